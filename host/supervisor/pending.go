package supervisor

import (
	"container/list"
	"context"
	"errors"
	"math"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/internal/hostaddr"
	"github.com/postern-project/postern/host/internal/retry"
)

const (
	maxPending          = 4096
	maxPendingPerSource = 1024
	// maxPerNode bounds a node's requests in progress; its tunnels do not count.
	maxPerNode = 32
	// pendingGrace is how long a connection is safe from being pushed out. Without it,
	// a herd of agents could push one another out before any had finished.
	pendingGrace = 2 * time.Second
	// A connection that finds no room waits for it, unread. Refused, a herd would
	// spend its time on new greetings. The wait leaves an agent 7 of its 15 s.
	maxWaiting  = 8192
	roomWithin  = 8 * time.Second
	lookForRoom = 250 * time.Millisecond
)

var errNoRoom = errors.New("no room")

// pendingSet bounds the connections whose peer is not known yet. When it is full a
// newcomer takes the place of the oldest, so that idle strangers cannot
// lock out a node, not even one that shares their address behind a balancer.
// While nodes are getting through, none is pushed out: the oldest is then the next to finish.
type pendingSet struct {
	limit, sourceLimit int
	size               prometheus.Gauge
	shed               prometheus.Counter
	waiting            atomic.Int32

	mu       sync.Mutex
	all      pendingList
	bySource map[string]*pendingList
}

type pendingList struct {
	list.List // of *pendingConn, oldest first

	proved time.Time // when one of them last proved a node
}

type pendingConn struct {
	set             *pendingSet
	conn            net.Conn
	source          string
	since           time.Time
	inAll, inSource *list.Element // nil once it has left
}

// perNode returns a set for the connections of known nodes, which shares p's metrics.
func (p *pendingSet) perNode() *pendingSet {
	return &pendingSet{limit: math.MaxInt, sourceLimit: maxPerNode, size: p.size, shed: p.shed, bySource: map[string]*pendingList{}}
}

func newPendingSet(limit, sourceLimit int) *pendingSet {
	return &pendingSet{
		limit: limit, sourceLimit: sourceLimit, bySource: map[string]*pendingList{},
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

// add returns nil if there is no room.
func (p *pendingSet) add(c net.Conn, source string, now time.Time) *pendingConn {
	entry := &pendingConn{set: p, conn: c, source: source, since: now}
	p.mu.Lock()
	defer p.mu.Unlock()
	if full := p.fullList(entry.source); full != nil {
		oldest := full.Front().Value.(*pendingConn)
		if now.Sub(oldest.since) < pendingGrace || now.Sub(full.proved) < pendingGrace {
			return nil
		}
		p.shed.Inc()
		p.remove(oldest)
		_ = oldest.conn.Close()
	}
	if p.bySource[entry.source] == nil {
		p.bySource[entry.source] = &pendingList{}
	}
	entry.inAll, entry.inSource = p.all.PushBack(entry), p.bySource[entry.source].PushBack(entry)
	p.size.Inc()
	return entry
}

// await is add with a wait for room. It returns nil if none came, or too many wait.
func (p *pendingSet) await(ctx context.Context, c net.Conn, source string) (entry *pendingConn) {
	if entry = p.add(c, source, time.Now()); entry != nil {
		return entry
	}
	defer p.waiting.Add(-1)
	if p.waiting.Add(1) <= maxWaiting {
		ctx, cancel := context.WithTimeout(ctx, roomWithin)
		defer cancel()
		_ = retry.Do(ctx, retry.Policy{Pause: lookForRoom}, func() error {
			if entry = p.add(c, source, time.Now()); entry == nil {
				return errNoRoom
			}
			return nil
		})
	}
	if entry == nil {
		p.shed.Inc()
	}
	return entry
}

func (p *pendingSet) fullList(source string) *pendingList {
	if same := p.bySource[source]; same != nil && same.Len() >= p.sourceLimit {
		return same
	}
	if p.all.Len() >= p.limit {
		return &p.all
	}
	return nil
}

func (entry *pendingConn) noteProof(now time.Time) {
	p := entry.set
	p.mu.Lock()
	defer p.mu.Unlock()
	if entry.inAll != nil {
		p.all.proved, p.bySource[entry.source].proved = now, now
	}
}

func (entry *pendingConn) release() {
	p := entry.set
	p.mu.Lock()
	defer p.mu.Unlock()
	if entry.inAll != nil {
		p.remove(entry)
	}
}

func (p *pendingSet) remove(entry *pendingConn) {
	same := p.bySource[entry.source]
	same.Remove(entry.inSource)
	if same.Len() == 0 {
		delete(p.bySource, entry.source)
	}
	p.all.Remove(entry.inAll)
	entry.inAll, entry.inSource = nil, nil
	p.size.Dec()
}

func sourceOf(addr net.Addr) string {
	tcp, _ := addr.(*net.TCPAddr)
	return hostaddr.Source(tcp.AddrPort().Addr()).String()
}

type connKey struct{}

// Authenticated says that a request has proved to come from a node. Its connection then counts against
// that node's own limit, not the strangers', so any number of nodes can wait in long polls behind one address.
func Authenticated(r *http.Request, node string) {
	if c, ours := r.Context().Value(connKey{}).(*conn); ours && c.pending.set != c.known {
		if entry := c.known.add(c.pending.conn, node, time.Now()); entry != nil {
			c.pending.noteProof(entry.since)
			c.pending.release()
			c.pending = entry
		}
	}
}
