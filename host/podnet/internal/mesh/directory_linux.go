package mesh

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/gaissmai/bart"
	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
)

// newMessageLimit allows a peer many times the discovery messages that it needs.
func newMessageLimit() *rate.Limiter { return rate.NewLimiter(50, 200) }

// A peer is another node with a key. It costs little until it has a session.
type peer struct {
	peers.Peer
	id     wgkey.ID
	sealer func() (*sealer, error)
	// messages limits what comes by relay or from a proved address. fromElsewhere is apart,
	// since a stranger can repeat a message that it has seen, and must not crowd those out.
	messages, fromElsewhere *rate.Limiter
	session                 atomic.Pointer[session]
}

// active returns nil for a peer that has no session, or is nil itself.
func (p *peer) active() *session {
	if p == nil {
		return nil
	}
	return p.session.Load()
}

// A directory finds peers. It is replaced, never changed.
type directory struct {
	byName    map[string]*peer
	byID      map[wgkey.ID]*peer
	byAddress bart.Table[*peer]
}

// next returns a directory of all, in which the peers that have not changed are those of d.
func (d *directory) next(self wgkey.Private, all map[string]peers.Peer) *directory {
	next := &directory{byName: make(map[string]*peer, len(all)), byID: make(map[wgkey.ID]*peer, len(all))}
	own := self.Public()
	for name, listed := range all {
		if listed.Key == own || listed.Key == (wgkey.Public{}) {
			continue
		}
		p := d.byName[name]
		if p == nil || !p.Equal(listed) {
			p = &peer{Peer: listed, id: listed.Key.ID(), messages: newMessageLimit(), fromElsewhere: newMessageLimit()}
			p.sealer = sync.OnceValues(func() (*sealer, error) { return newSealer(self, p.Key) })
		}
		next.byName[name], next.byID[p.id] = p, p
		for _, cidr := range p.PodCIDRs {
			next.byAddress.Insert(cidr, p)
		}
	}
	return next
}

// sources holds the UDP addresses that peers have proved to send from. Packets from any other are dropped unread.
type sources struct {
	mu       sync.RWMutex
	sessions map[netip.AddrPort]*session
}

func (s *sources) lookup(address netip.AddrPort) *session {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.sessions[address]
}

func (s *sources) add(address netip.AddrPort, owner *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions[address] = owner
}

func (s *sources) remove(owner *session, addresses ...netip.AddrPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, address := range addresses {
		if s.sessions[address] == owner {
			delete(s.sessions, address)
		}
	}
}
