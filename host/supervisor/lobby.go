package supervisor

import (
	"container/list"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const (
	maxGuests          = 4096
	maxGuestsPerSource = 1024
	// guestGrace is how long a guest is safe from being pushed out. Without it,
	// a herd of agents could push one another out before any had finished.
	guestGrace = 2 * time.Second
)

// lobby bounds the connections whose peer is not known yet. When it is full a
// newcomer takes the place of the oldest guest, so that idle strangers cannot
// lock out a node, not even one that shares their address behind a balancer.
type lobby struct {
	limit, sourceLimit int
	size               prometheus.Gauge
	shed               prometheus.Counter

	mu       sync.Mutex
	all      list.List // of *guest, oldest first
	bySource map[netip.Addr]*list.List
}

type guest struct {
	conn            net.Conn
	source          netip.Addr
	since           time.Time
	inAll, inSource *list.Element // nil once it has left
}

func newLobby(limit, sourceLimit int) *lobby {
	return &lobby{
		limit: limit, sourceLimit: sourceLimit, bySource: map[netip.Addr]*list.List{},
		size: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "postern_supervisor_connections",
			Help: "Connections to the supervisor port that are neither tunnels nor passed to the API server.",
		}),
		shed: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "postern_supervisor_connections_shed_total",
			Help: "Connections closed at the limit on unauthenticated connections.",
		}),
	}
}

// enter returns nil if there is no room.
func (l *lobby) enter(c net.Conn, now time.Time) *guest {
	g := &guest{conn: c, source: sourceOf(c.RemoteAddr()), since: now}
	l.mu.Lock()
	defer l.mu.Unlock()
	if full := l.fullList(g.source); full != nil {
		l.shed.Inc()
		oldest := full.Front().Value.(*guest)
		if now.Sub(oldest.since) < guestGrace {
			return nil
		}
		l.remove(oldest)
		_ = oldest.conn.Close()
	}
	if l.bySource[g.source] == nil {
		l.bySource[g.source] = list.New()
	}
	g.inAll, g.inSource = l.all.PushBack(g), l.bySource[g.source].PushBack(g)
	l.size.Inc()
	return g
}

func (l *lobby) fullList(source netip.Addr) *list.List {
	if same := l.bySource[source]; same != nil && same.Len() >= l.sourceLimit {
		return same
	}
	if l.all.Len() >= l.limit {
		return &l.all
	}
	return nil
}

func (l *lobby) leave(g *guest) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if g.inAll != nil {
		l.remove(g)
	}
}

func (l *lobby) remove(g *guest) {
	same := l.bySource[g.source]
	same.Remove(g.inSource)
	if same.Len() == 0 {
		delete(l.bySource, g.source)
	}
	l.all.Remove(g.inAll)
	g.inAll, g.inSource = nil, nil
	l.size.Dec()
}

// sourceOf takes an IPv6 /64 for one source, since one host may own it all.
func sourceOf(addr net.Addr) netip.Addr {
	tcp, _ := addr.(*net.TCPAddr)
	ip := tcp.AddrPort().Addr().Unmap()
	if ip.Is6() {
		return netip.PrefixFrom(ip, 64).Masked().Addr()
	}
	return ip
}
