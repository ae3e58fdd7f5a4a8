package mesh

import (
	"crypto/rand"
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/replay"

	"github.com/postern-project/postern/host/podnet/internal/relay"
)

const (
	// The path in use is pinged every heartbeat. After doubtAfter without an answer the
	// others are tried too, so that one is ready when it is given up after lapseAfter.
	heartbeat  = 2 * time.Second
	doubtAfter = 3 * time.Second
	lapseAfter = 6500 * time.Millisecond
	// All paths are tried each searchFast for searchFor after any news, and then each
	// searchSlow, which is short enough to keep a hole in a NAT open for the other side.
	searchFast = time.Second
	searchFor  = 8 * time.Second
	searchSlow = 10 * time.Second
	// searchLost applies while no path works.
	searchLost = 3 * time.Second
	// maxLearnt bounds the addresses that a peer can have us try, besides those that the servers list.
	maxLearnt  = 12
	maxPending = 256
)

// A route is one way to a peer: a UDP address, or else a server's relay. The zero route is none.
type route struct {
	address netip.AddrPort
	link    *relay.Link
}

func (r route) direct() bool { return r.address.IsValid() }

// A path is a route, and what is known of it.
type path struct {
	route
	// learnt is when the peer last named or used the address. It is zero for one that the servers list.
	learnt   time.Time
	pinged   time.Time
	answered time.Time
	rtt      time.Duration
}

func (p *path) works(now time.Time) bool { return p != nil && now.Sub(p.answered) < lapseAfter }

// surroundings are what a finder needs of its node.
type surroundings interface {
	transmit(r route, m message, size int)
	links() []*relay.Link
	// offered returns the addresses at which servers see this node.
	offered() []netip.AddrPort
	isOwn(netip.Addr) bool
	// usable reports whether packets may be sent to an address.
	usable(netip.AddrPort) bool
	// confirmed is called when the peer has proved a new session, and so has no WireGuard state from before.
	confirmed(by route)
	// heardFrom is called with each address that a fresh message came from.
	heardFrom(netip.AddrPort)
}

// A finder keeps the best path to one peer. Only the answer to a challenge
// makes a path good, so neither a forged nor a repeated message can move traffic.
type finder struct {
	node surroundings
	// fullSize is the size of the largest packet, which a direct path must be seen to carry.
	fullSize int
	inUse    bool

	session, peerSession uint64
	counter              uint64
	// Messages of peerSession count as fresh once each, and only from firstCounter on.
	firstCounter uint64
	seen         replay.Filter

	paths   []*path
	current *path // nil before the peer's first answer; it stays while nothing works
	pending map[uint64]challenge
	// news is when a search last had a reason to succeed.
	news, searched, challenged time.Time
}

// A challenge is a ping that awaits its pong.
type challenge struct {
	path *path // nil if it only asks for the peer's session
	sent time.Time
	full bool
}

func random() uint64 {
	var bytes [8]byte
	_, _ = rand.Read(bytes[:]) // never fails
	return binary.BigEndian.Uint64(bytes[:]) | 1
}

func newFinder(node surroundings, listed []netip.AddrPort, fullSize int, now time.Time) *finder {
	f := &finder{node: node, fullSize: fullSize, session: random(), pending: map[uint64]challenge{}, news: now}
	for _, address := range listed {
		if r := (route{address: address}); node.usable(address) && f.find(r) == nil {
			f.paths = append(f.paths, &path{route: r})
		}
	}
	return f
}

func (f *finder) find(r route) *path {
	if i := slices.IndexFunc(f.paths, func(p *path) bool { return p.route == r }); i >= 0 {
		return f.paths[i]
	}
	return nil
}

func (f *finder) send(r route, m message, size int) {
	f.counter++
	m.InUse, m.Session, m.PeerSession, m.Counter = f.inUse, f.session, f.peerSession, f.counter
	f.node.transmit(r, m, size)
}

func (f *finder) ping(r route, c challenge) {
	if len(f.pending) >= maxPending {
		return
	}
	m, size := message{header: header{Kind: kindPing, Challenge: random()}}, 0
	if !r.direct() {
		m.addresses = f.node.offered()
	}
	if c.full {
		size = f.fullSize
	}
	if c.path != nil {
		c.path.pinged = c.sent
	}
	f.pending[m.Challenge] = c
	f.send(r, m, size)
}

// search tries every path. Both nodes do, which is what opens the NATs on both sides.
func (f *finder) search(now time.Time) {
	f.searched = now
	for _, link := range f.node.links() {
		if r := (route{link: link}); f.find(r) == nil {
			f.paths = append(f.paths, &path{route: r})
		}
	}
	sure := f.current != nil && f.current.direct() && now.Sub(f.current.answered) < doubtAfter
	for _, p := range f.paths {
		if p.direct() || !sure {
			f.ping(p.route, challenge{path: p, sent: now})
		}
	}
}

// restart searches now and for a while, since something has changed.
func (f *finder) restart(now time.Time) {
	f.news, f.searched = now, time.Time{}
	f.tick(now)
}

func (f *finder) tick(now time.Time) {
	maps.DeleteFunc(f.pending, func(_ uint64, c challenge) bool { return now.Sub(c.sent) > lapseAfter })
	f.paths = slices.DeleteFunc(f.paths, func(p *path) bool {
		closed := p.link != nil && p.link.Closed()
		if closed {
			p.answered = time.Time{}
		}
		return closed
	})
	f.choose(now)
	interval := searchSlow
	switch {
	case f.current.works(now) && now.Sub(f.current.answered) > doubtAfter:
		f.news, interval = now, searchFast
	case now.Sub(f.news) < searchFor:
		interval = searchFast
	case !f.current.works(now):
		interval = searchLost
	}
	if now.Sub(f.searched) >= interval {
		f.search(now)
	}
	if f.current.works(now) && now.Sub(f.current.pinged) >= heartbeat {
		f.ping(f.current.route, challenge{path: f.current, sent: now})
	}
}

// choose prefers a direct path to a relay, and leaves one that works only for a much faster one.
func (f *finder) choose(now time.Time) {
	for _, p := range f.paths {
		switch best := f.current; {
		case !p.works(now):
		case !best.works(now):
			f.current = p
		case now.Sub(p.answered) > heartbeat:
			// It may have died with the one in use.
		case p.direct() && !best.direct(), p.direct() == best.direct() && p.rtt+time.Millisecond < best.rtt*2/3:
			f.current = p
		}
	}
}

// receive takes an authentic message, which may be an old one, and reports whether the peer has closed the session.
func (f *finder) receive(from route, m message, now time.Time) (closed bool) {
	known := m.Session == f.peerSession
	if known && (m.Counter < f.firstCounter || !f.seen.ValidateCounter(m.Counter, 1<<63)) {
		return false
	}
	if known && from.direct() {
		f.node.heardFrom(from.address)
	}
	switch m.Kind {
	case kindPing:
		f.answer(from, m, known, now)
	case kindPong:
		f.accept(from, m, now)
	case kindClose:
		return known
	}
	return false
}

func (f *finder) answer(from route, ping message, known bool, now time.Time) {
	// Sent before the pong, so that the peer is confirmed by the time that it pings again.
	if !known && now.Sub(f.challenged) > 100*time.Millisecond {
		f.challenged = now
		f.ping(from, challenge{sent: now})
	}
	pong := message{header: header{Kind: kindPong, Challenge: ping.Challenge}}
	if from.direct() {
		pong.addresses = []netip.AddrPort{from.address}
	}
	f.send(from, pong, 0)
	if !known {
		return
	}
	// A ping that got through is a reason to try the way back at once.
	for _, address := range append(ping.addresses, pong.addresses...) {
		if p, added := f.learn(address, now); added || p != nil && p.route == from && !p.works(now) && now.Sub(p.pinged) > searchFast/4 {
			f.ping(p.route, challenge{path: p, sent: now})
		}
	}
}

func (f *finder) learn(address netip.AddrPort, now time.Time) (p *path, added bool) {
	if p = f.find(route{address: address}); p != nil || !f.node.usable(address) {
		if p != nil && !p.learnt.IsZero() {
			p.learnt = now
		}
		return p, false
	}
	learnt := slices.DeleteFunc(slices.Clone(f.paths), func(p *path) bool { return p.learnt.IsZero() || p == f.current })
	if len(learnt) >= maxLearnt {
		oldest := slices.MinFunc(learnt, func(a, b *path) int { return a.learnt.Compare(b.learnt) })
		if now.Sub(oldest.learnt) < searchSlow {
			return nil, false // or a peer could have us send to any number of addresses
		}
		f.paths = slices.DeleteFunc(f.paths, func(p *path) bool { return p == oldest })
	}
	p = &path{route: route{address: address}, learnt: now}
	f.paths, f.news = append(f.paths, p), now
	return p, true
}

func (f *finder) accept(from route, pong message, now time.Time) {
	c, asked := f.pending[pong.Challenge]
	if !asked {
		return
	}
	delete(f.pending, pong.Challenge)
	if pong.Session != f.peerSession {
		f.confirm(from, pong, now)
		return
	}
	// Until the peer has confirmed this session, it would drop what we send.
	p := c.path
	if p == nil || pong.PeerSession != f.session || p.direct() && (len(pong.addresses) != 1 || !f.unforwarded(p, pong.addresses[0].Addr())) {
		return
	}
	if p.direct() && !p.works(now) && !c.full {
		f.ping(p.route, challenge{path: p, sent: now, full: true})
		return
	}
	p.answered, p.rtt = now, now.Sub(c.sent)
	f.choose(now)
}

// confirm starts afresh with a peer that has restarted, or has only now answered.
func (f *finder) confirm(from route, pong message, now time.Time) {
	if f.peerSession != 0 {
		clear(f.pending) // a late pong of the old session must not bring it back
	}
	f.peerSession, f.firstCounter, f.current = pong.Session, pong.Counter+1, nil
	f.seen.Reset()
	for _, p := range f.paths {
		p.answered = time.Time{}
	}
	if from.direct() {
		f.node.heardFrom(from.address)
		f.learn(from.address, now)
	}
	f.node.confirmed(from)
	f.restart(now)
}

// unforwarded reports whether the peer saw the ping come from where it should have.
// Another machine at a shop may have the peer's LAN address, and so get its pings. If it
// passed them on, it would become the path: unable to read the traffic, but able to drop it.
func (f *finder) unforwarded(p *path, seen netip.Addr) bool {
	if p.address.Addr().IsPrivate() {
		return seen.IsPrivate() && f.node.isOwn(seen)
	}
	return !seen.IsPrivate() || p.learnt.IsZero() && f.node.isOwn(seen)
}

// close tells the peer that this session is over.
func (f *finder) close() {
	if f.current != nil {
		f.send(f.current.route, message{header: header{Kind: kindClose}}, 0)
	}
}
