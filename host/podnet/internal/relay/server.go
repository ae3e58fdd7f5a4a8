package relay

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
)

// A node that sends more frames than this is read more slowly, which holds up nobody else.
const (
	maxFramesPerSecond = 50_000
	maxFramesAtOnce    = 5_000
)

// A Server passes frames between the nodes that are connected to it.
type Server struct {
	name  string
	table *peers.Table
	log   *slog.Logger

	usage     usage
	relayed   prometheus.Counter
	unrouted  prometheus.Counter
	malformed prometheus.Counter

	mu       sync.RWMutex // guards the rest
	byID     map[wgkey.ID]*member
	byTicket map[ticket]*member
	stopped  bool
}

// A member is one node's connection.
type member struct {
	*conn
	node   string
	key    wgkey.Public
	id     wgkey.ID
	ticket ticket
}

// NewServer returns the relay of the named server, for the nodes in table.
func NewServer(name string, table *peers.Table, metrics prometheus.Registerer, log *slog.Logger) (*Server, error) {
	dropped := func(reason string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Name: "postern_relay_dropped_frames_total", Help: "Frames that the relay did not pass on.", ConstLabels: prometheus.Labels{"reason": reason}}
	}
	s := &Server{
		name: name, table: table, log: log, byID: map[wgkey.ID]*member{}, byTicket: map[ticket]*member{},
		relayed:  prometheus.NewCounter(prometheus.CounterOpts{Name: "postern_relay_bytes_total", Help: "Bytes that this server took in to relay between nodes."}),
		unrouted: prometheus.NewCounter(dropped("not_connected")), malformed: prometheus.NewCounter(dropped("malformed")),
	}
	return s, errors.Join(
		metrics.Register(s.relayed), metrics.Register(s.unrouted), metrics.Register(s.malformed),
		metrics.Register(prometheus.NewCounterFunc(dropped("queue_full"), func() float64 { return float64(s.usage.dropped.Load()) })),
		metrics.Register(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "postern_relay_nodes", Help: "Nodes connected to this server's relay."},
			func() float64 { return float64(s.Len()) })))
}

// Len returns the number of connected nodes.
func (s *Server) Len() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.byID)
}

// Serve takes the request of a node that has proved its name, and returns when its connection ends.
func (s *Server) Serve(w http.ResponseWriter, r *http.Request, node string) {
	peer, _ := s.table.Lookup(node)
	switch wanted := r.Header.Get(serverHeader); {
	case r.Header.Get("Upgrade") != protocol:
		http.Error(w, "this server's relay speaks "+protocol+"; upgrade the servers first", http.StatusUpgradeRequired)
	case wanted != s.name:
		http.Error(w, "this address led to server "+s.name, http.StatusMisdirectedRequest)
	case peer.Key == wgkey.Public{}:
		http.Error(w, "node "+node+" is not on this server's pod network yet", http.StatusServiceUnavailable)
	default:
		err := s.serve(w, r, &member{node: node, key: peer.Key, id: peer.Key.ID()})
		level := slog.LevelDebug
		if errors.Is(err, errMalformed) {
			s.malformed.Inc()
			level = slog.LevelWarn
		}
		s.log.Log(r.Context(), level, "A node's relay connection has ended", "node", node, "cause", err)
	}
}

func (s *Server) serve(w http.ResponseWriter, r *http.Request, m *member) (err error) {
	if m.ticket, err = ticketOf(r.TLS); err != nil {
		return err
	}
	secured, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	if m.conn, err = newConn(secured, buffered, &s.usage); err != nil {
		return errors.Join(err, secured.Close())
	}
	defer m.close()
	defer s.remove(m)
	if !s.add(m) {
		return errors.New("the node has left the pod network, or the server is stopping")
	}
	if _, err := io.WriteString(secured, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+protocol+"\r\n\r\n"); err != nil {
		return err
	}
	if from, err := netip.ParseAddrPort(r.RemoteAddr); err == nil {
		m.tellAddress(from.Addr(), 0)
	}
	pace := rate.NewLimiter(maxFramesPerSecond, maxFramesAtOnce)
	return m.run(func(f *Frame) {
		time.Sleep(pace.Reserve().Delay())
		s.forward(m, f)
	})
}

func (s *Server) forward(from *member, f *Frame) {
	if f.Kind() != Data && f.Kind() != Discovery {
		f.Release()
		return
	}
	s.mu.RLock()
	to := s.byID[f.Peer()]
	s.mu.RUnlock()
	if to == nil {
		s.unrouted.Inc()
		f.Release()
		return
	}
	s.relayed.Add(float64(len(f.bytes)))
	f.setPeer(from.id)
	to.queue.push(f, time.Now())
}

func (m *member) tellAddress(ip netip.Addr, port uint16) {
	text, _ := netip.AddrPortFrom(ip.Unmap().WithZone(""), port).MarshalBinary() // never fails
	m.send(seenAt, wgkey.ID{}, text)
}

func (s *Server) admits(m *member) bool {
	peer, _ := s.table.Lookup(m.node)
	return peer.Key == m.key && !s.stopped
}

// add replaces the node's earlier connection, which has most likely died unnoticed.
func (s *Server) add(m *member) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.admits(m) {
		return false
	}
	if old := s.byID[m.id]; old != nil {
		old.close()
	}
	s.byID[m.id], s.byTicket[m.ticket] = m, m
	return true
}

func (s *Server) remove(m *member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.byTicket, m.ticket)
	if s.byID[m.id] == m {
		delete(s.byID, m.id)
	}
}

// Run disconnects each node that leaves the table, and all of them when ctx ends.
func (s *Server) Run(ctx context.Context) {
	for {
		changed := s.table.Changed()
		s.mu.Lock()
		s.stopped = ctx.Err() != nil
		stopped := s.stopped
		for _, m := range s.byID {
			if !s.admits(m) {
				m.close()
			}
		}
		s.mu.Unlock()
		if stopped {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// Observe tells each node where its datagrams come from, until ctx ends. The answer
// takes the node's connection, so it cannot be forged, and a stranger gets none.
func (s *Server) Observe(ctx context.Context, address string) error {
	socket, err := new(net.ListenConfig).ListenPacket(ctx, "udp", address)
	if err != nil {
		return fmt.Errorf("listen on UDP %s: %w", address, err)
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	for {
		var datagram [len(ticket{}) + 1]byte
		size, from, err := socket.(*net.UDPConn).ReadFromUDPAddrPort(datagram[:])
		if err != nil {
			return err
		}
		s.mu.RLock()
		m := s.byTicket[ticket(datagram[:])]
		s.mu.RUnlock()
		if m != nil && size == len(ticket{}) {
			m.tellAddress(from.Addr(), from.Port())
		}
	}
}
