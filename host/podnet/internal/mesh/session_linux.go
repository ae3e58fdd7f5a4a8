package mesh

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"golang.zx2c4.com/wireguard/device"

	"github.com/postern-project/postern/host/podnet/internal/relay"
)

const (
	// idleAfter is how long a session outlasts its last packet.
	idleAfter = 2 * time.Minute
	// unreachableAfter is how long a peer may be silent before its packets are held back, and status names it.
	unreachableAfter = 15 * time.Second
	// A peer's newest maxHeld packets wait for its session, for holdFor.
	maxHeld = 16
	holdFor = 5 * time.Second
	// handshakeAfter spaces our own attempts, which go on when wireguard-go has given up.
	handshakeAfter = device.RekeyTimeout
)

// A session is what a node keeps for a peer that it talks to.
type session struct {
	mesh *Mesh
	peer *peer

	// Packets use these, on any goroutine.
	route atomic.Pointer[route] // nil until the peer has answered
	// keyed is set once WireGuard has made its handshake, and open while packets may go to it.
	keyed, open atomic.Bool
	used        atomic.Bool // since the last tick
	handshakes  *rate.Limiter

	// The mesh's loop alone uses the rest.
	*finder
	sources  []netip.AddrPort
	held     [][]byte
	heldAt   time.Time
	lastUsed time.Time
	// reached is when a path last worked, or the session began.
	reached, shook time.Time
	logged         route
}

func newSession(m *Mesh, p *peer, now time.Time) *session {
	s := &session{mesh: m, peer: p, handshakes: rate.NewLimiter(5, 10), lastUsed: now, reached: now}
	var listed []netip.AddrPort
	for _, ip := range slices.Concat(p.Addresses, p.External) {
		listed = append(listed, netip.AddrPortFrom(ip, Port))
	}
	s.finder = newFinder(s, listed, m.options.MTU+device.MessageTransportSize, now)
	return s
}

func (s *session) transmit(r route, m message, size int) {
	keys, err := s.peer.sealer()
	switch {
	case err != nil:
	case r.direct():
		s.mesh.socket.send(r.address, keys.seal(m, size))
	default:
		r.link.Send(relay.Discovery, s.peer.id, keys.seal(m, size))
	}
}

func (s *session) links() []*relay.Link      { return s.mesh.relay.Links() }
func (s *session) offered() []netip.AddrPort { return s.mesh.seenAt }

func (s *session) isOwn(ip netip.Addr) bool {
	return slices.Contains(s.mesh.local, ip) || slices.ContainsFunc(s.mesh.seenAt, func(a netip.AddrPort) bool { return a.Addr() == ip })
}

func (s *session) usable(address netip.AddrPort) bool {
	ip := address.Addr()
	return address.Port() != 0 && ip.IsGlobalUnicast() && !slices.Contains(s.mesh.local, ip) && !contains(s.mesh.options.Internal, ip)
}

func (s *session) heardFrom(address netip.AddrPort) {
	s.mesh.sources.add(address, s)
	s.sources = append(slices.DeleteFunc(s.sources, func(a netip.AddrPort) bool { return a == address }), address)
	if len(s.sources) > maxLearnt {
		s.mesh.sources.remove(s, s.sources[0])
		s.sources = s.sources[1:]
	}
}

// confirmed adds the peer to WireGuard afresh. Its old keys would cost 15 s to give
// up, and its old timestamp would shut out a node whose clock has gone back.
func (s *session) confirmed(by route) {
	s.open.Store(false)
	s.mesh.device.RemovePeer(device.NoisePublicKey(s.peer.Key))
	s.keyed.Store(false)
	s.route.Store(&by) // the peer may find a path, and ask for a handshake, before we do
	s.shook = time.Time{}
	var config strings.Builder
	fmt.Fprintf(&config, "public_key=%x\nendpoint=%s\n", s.peer.Key[:], s.peer.Name)
	for _, cidr := range s.peer.PodCIDRs {
		fmt.Fprintf(&config, "allowed_ip=%s\n", cidr)
	}
	if err := s.mesh.device.IpcSet(config.String()); err != nil {
		s.mesh.options.Log.Error("Cannot add a WireGuard peer", "node", s.peer.Name, "error", err)
	}
}

// update makes the packets' side follow the finder.
func (s *session) update(now time.Time) {
	if s.peer.active() != s {
		return
	}
	if s.current.works(now) {
		s.reached = now
		s.route.Store(&s.current.route)
		if s.logged != s.current.route {
			s.logged = s.current.route
			s.mesh.options.Log.Debug("Pod traffic has a new path", "node", s.peer.Name, "path", s.state(now).Path)
		}
		// Only one of the two begins, since handshakes that cross cancel each other.
		if !s.keyed.Load() && now.Sub(s.shook) > handshakeAfter && bytes.Compare(s.mesh.id[:], s.peer.id[:]) < 0 {
			s.shook = now
			if p := s.mesh.device.LookupPeer(device.NoisePublicKey(s.peer.Key)); p != nil {
				_ = p.SendHandshakeInitiation(false) // it is tried again
			}
		}
	}
	open := s.keyed.Load() && now.Sub(s.reached) < unreachableAfter
	s.open.Store(open)
	if open && len(s.held) > 0 {
		s.mesh.link.release(s.held)
	}
	if open || now.Sub(s.heldAt) > holdFor {
		s.held = nil
	}
}

func (s *session) state(now time.Time) State {
	state := State{Node: s.peer.Name, Unreachable: s.inUse && now.Sub(s.reached) >= unreachableAfter}
	if s.current.works(now) {
		if state.Path.Address = s.current.address; s.current.link != nil {
			state.Path.Server = s.current.link.Server
		}
	}
	return state
}

func (s *session) end() {
	s.close()
	s.peer.session.Store(nil)
	s.mesh.device.RemovePeer(device.NoisePublicKey(s.peer.Key))
	s.mesh.sources.remove(s, s.sources...)
	delete(s.mesh.sessions, s)
	s.mesh.options.Log.Debug("Dropped a WireGuard peer", "node", s.peer.Name)
}
