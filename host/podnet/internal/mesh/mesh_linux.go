package mesh

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/podnet/internal/relay"
)

const (
	tickEvery = 250 * time.Millisecond
	// probeEvery is how often a node with sessions asks where it is seen. NATs forget after 30 s.
	probeEvery = 20 * time.Second
)

// Options describe a node's end of the mesh.
type Options struct {
	Link string
	MTU  int
	Key  wgkey.Private
	// PodCIDRs are this node's. Internal are the cluster's networks, through which no path may lead.
	PodCIDRs, Internal []netip.Prefix
	Servers            relay.Servers
	Metrics            *Metrics
	Log                *slog.Logger
}

// A Mesh is a node's WireGuard device.
type Mesh struct {
	options Options
	id      wgkey.ID
	metrics *Metrics
	device  *device.Device
	link    *link
	socket  *socket
	relay   *relay.Client

	directory         atomic.Pointer[directory]
	sources           sources
	inbound, outbound *window
	// events run on the loop.
	events  chan func()
	stopped context.Context
	stop    context.CancelFunc
	work    sync.WaitGroup

	// The loop alone uses the rest.
	sessions map[*session]struct{}
	local    []netip.Addr
	seenAt   []netip.AddrPort
	probed   time.Time
}

// Open makes the link, and starts with no peers. The link is left down and without addresses.
func Open(options Options) (*Mesh, error) {
	socket, err := listen(Port)
	if err != nil {
		return nil, err
	}
	pods, err := openTUN(options.Link, options.MTU)
	if err != nil {
		return nil, errors.Join(err, socket.conn.Close())
	}
	m, err := newMesh(options, socket, pods)
	if err == nil {
		m.work.Go(func() { m.relay.Run(m.stopped) })
		m.work.Go(m.loop)
	}
	return m, err
}

func newMesh(options Options, socket *socket, pods tun.Device) (*Mesh, error) {
	m := &Mesh{
		options: options, id: options.Key.Public().ID(), metrics: options.Metrics, socket: socket,
		relay: relay.NewClient(options.Servers, options.Log), inbound: newWindow(), outbound: newWindow(),
		events: make(chan func(), 1024), sessions: map[*session]struct{}{},
		sources: sources{sessions: map[netip.AddrPort]*session{}},
	}
	m.stopped, m.stop = context.WithCancel(context.Background())
	m.directory.Store(&directory{})
	m.link = &link{Device: pods, mesh: m, released: make(chan []byte, 256)}
	m.device = device.NewDevice(m.link, &bind{Mesh: m}, &device.Logger{
		Verbosef: device.DiscardLogf,
		Errorf:   func(format string, args ...any) { options.Log.Debug("WireGuard: " + fmt.Sprintf(format, args...)) },
	})
	// Otherwise a node that passed on another's packet would get the answers.
	m.device.DisableSomeRoamingForBrokenMobileSemantics()
	if err := errors.Join(m.device.IpcSet(fmt.Sprintf("private_key=%x\n", options.Key.Exchange.Bytes())), m.device.Up()); err != nil {
		m.Close()
		return nil, fmt.Errorf("start WireGuard: %w", err)
	}
	return m, nil
}

// Close returns once all work has stopped. The link stays.
func (m *Mesh) Close() {
	m.stop()
	m.work.Wait()
	m.device.Close()
	_ = m.socket.conn.Close() // the device has closed it, if it ever came up
}

// Done is closed when the mesh has stopped, as it does if someone removes its link.
func (m *Mesh) Done() <-chan struct{} { return m.stopped.Done() }

// SetPeers returns once the keys that are not in all have stopped working.
func (m *Mesh) SetPeers(all map[string]peers.Peer) {
	m.call(func() {
		next := m.directory.Load().next(m.options.Key, all)
		m.directory.Store(next)
		for s := range m.sessions {
			if next.byName[s.peer.Name] != s.peer {
				s.end()
			}
		}
	})
}

// States describes the peers that have a session, in no order.
func (m *Mesh) States() (states []State) {
	m.call(func() {
		for s := range m.sessions {
			states = append(states, s.state(time.Now()))
		}
	})
	return states
}

// Relays names the servers that can relay for this node now.
func (m *Mesh) Relays() (servers []string) {
	for _, link := range m.relay.Links() {
		servers = append(servers, link.Server)
	}
	slices.Sort(servers)
	return servers
}

// post drops the event if the loop is far behind. Whatever is posted is repeated, or made up for by the next tick.
func (m *Mesh) post(event func()) {
	select {
	case m.events <- event:
	default:
	}
}

// call returns once work has run on the loop, or the loop has ended.
func (m *Mesh) call(work func()) {
	done := make(chan struct{})
	select {
	case m.events <- func() { work(); close(done) }:
	case <-m.stopped.Done():
	}
	select {
	case <-done:
	case <-m.stopped.Done():
		m.work.Wait()
	}
}

func (m *Mesh) loop() {
	ticker := time.NewTicker(tickEvery)
	defer ticker.Stop()
	for {
		select {
		case <-m.stopped.Done():
			return
		case event := <-m.events:
			event()
		case <-m.relay.Changed:
			m.relaysChanged(time.Now())
		case <-ticker.C:
			m.tick(time.Now())
		}
	}
}

func (m *Mesh) tick(now time.Time) {
	m.inbound.settle()
	m.outbound.settle()
	if len(m.sessions) > 0 && now.Sub(m.probed) > probeEvery {
		m.probe(now)
	}
	for s := range m.sessions {
		if s.used.Swap(false) {
			s.lastUsed, s.inUse = now, true
		}
		if now.Sub(s.lastUsed) > idleAfter {
			s.end()
			continue
		}
		s.tick(now)
		s.update(now)
	}
}

// probe looks for this node's own addresses: on its links, and as the servers see them.
func (m *Mesh) probe(now time.Time) {
	m.probed = now
	if addresses, err := net.InterfaceAddrs(); err == nil {
		m.local = m.local[:0]
		for _, address := range addresses {
			if prefix, err := netip.ParsePrefix(address.String()); err == nil {
				m.local = append(m.local, prefix.Addr())
			}
		}
	}
	for _, link := range m.relay.Links() {
		if datagram, to := link.Probe(); to.IsValid() {
			m.socket.send(to, datagram)
		}
	}
}

func (m *Mesh) relaysChanged(now time.Time) {
	m.seenAt = nil
	for _, link := range m.relay.Links() {
		seen, ok := link.SeenAt()
		if seen.Port() == 0 {
			// No datagram has reached the server. Most NATs keep the port if they can.
			seen, m.probed = netip.AddrPortFrom(seen.Addr(), Port), time.Time{}
		}
		if ok && !slices.Contains(m.seenAt, seen) {
			m.seenAt = append(m.seenAt, seen)
		}
	}
	for s := range m.sessions {
		s.restart(now)
		s.update(now)
	}
}

// sessionWith starts a session if there is none, and returns nil for a peer that has left the directory.
func (m *Mesh) sessionWith(p *peer, now time.Time) *session {
	if p.active() == nil && m.directory.Load().byName[p.Name] == p {
		if now.Sub(m.probed) > probeEvery {
			m.probe(now)
		}
		s := newSession(m, p, now)
		m.sessions[s] = struct{}{}
		p.session.Store(s)
	}
	return p.active()
}

// await keeps a packet until its peer can take it.
func (m *Mesh) await(p *peer, packet []byte) {
	now := time.Now()
	if s := m.sessionWith(p, now); s != nil {
		s.held, s.heldAt = append(s.held[max(0, len(s.held)-maxHeld+1):], packet), now
		s.lastUsed, s.inUse = now, true
		s.tick(now)
		s.update(now)
	}
}

func (m *Mesh) receive(p *peer, from route, received message) {
	now, s := time.Now(), p.active()
	if received.Kind == kindPing && received.InUse {
		s = m.sessionWith(p, now)
	}
	switch {
	case s == nil:
	case s.receive(from, received, now):
		s.end()
	default:
		s.update(now)
	}
}
