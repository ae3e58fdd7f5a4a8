package mesh

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/podnet/internal/relay"
)

const (
	testTick = 250 * time.Millisecond
	testSize = 1452
)

// A world carries messages between two finders, in simulated time.
type world struct {
	now    time.Time
	a, b   *testNode
	relays []*relay.Link
	// carries decides the fate of each message. flying holds those under way, and log all that arrived.
	carries     func(r route, size int) bool
	flying, log []flight
}

type flight struct {
	to   *testNode
	from route
	m    message
}

type testNode struct {
	*finder
	world         *world
	address       netip.AddrPort
	confirmations int
	sentTo        map[netip.AddrPort]int
}

func (n *testNode) other() *testNode {
	if n == n.world.a {
		return n.world.b
	}
	return n.world.a
}

func (n *testNode) transmit(r route, m message, size int) {
	from := r
	if n.sentTo[r.address]++; r.direct() {
		from.address = n.address
	}
	if w := n.world; (!r.direct() || r.address == n.other().address) && w.carries(r, size) {
		w.flying = append(w.flying, flight{n.other(), from, m})
	}
}

func (n *testNode) links() []*relay.Link          { return n.world.relays }
func (n *testNode) offered() []netip.AddrPort     { return []netip.AddrPort{n.address} }
func (n *testNode) isOwn(ip netip.Addr) bool      { return ip == n.address.Addr() }
func (n *testNode) usable(to netip.AddrPort) bool { return to != n.address }
func (n *testNode) confirmed(route)               { n.confirmations++ }
func (*testNode) heardFrom(netip.AddrPort)        {}
func (n *testNode) start(listed ...netip.AddrPort) {
	n.finder = newFinder(n, listed, testSize, n.world.now)
}
func (n *testNode) goes(direct bool) bool {
	return n.current.works(n.world.now) && n.current.direct() == direct
}

func newWorld() *world {
	w := &world{now: time.Unix(1e9, 0), relays: []*relay.Link{{Server: "one"}, {Server: "two"}}, carries: func(route, int) bool { return true }}
	node := func(address string) *testNode {
		n := &testNode{world: w, address: netip.MustParseAddrPort(address), sentTo: map[netip.AddrPort]int{}}
		n.start()
		return n
	}
	w.a, w.b = node("192.0.2.1:51820"), node("192.0.2.2:51820")
	return w
}

func (w *world) run(d time.Duration) {
	for end := w.now.Add(d); w.now.Before(end); w.now = w.now.Add(testTick) {
		w.a.tick(w.now)
		w.b.tick(w.now)
		for ; len(w.flying) > 0; w.flying = w.flying[1:] {
			f := w.flying[0]
			w.log = append(w.log, f)
			f.to.receive(f.from, f.m, w.now)
		}
	}
}

func (w *world) want(t *testing.T, direct bool, when string) {
	t.Helper()
	if !w.a.goes(direct) || !w.b.goes(direct) {
		t.Fatalf("%s: want direct=%t, have %+v and %+v", when, direct, w.a.current, w.b.current)
	}
}

func TestAPathThatStopsIsLeftWithinTenSecondsAndTakenAgainWhenItReturns(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	w := newWorld()
	w.run(2 * time.Second)
	for range 100 {
		w.want(t, true, "with UDP")
		w.run(time.Duration(random.IntN(60_000)) * time.Millisecond)
		w.carries = func(r route, _ int) bool { return !r.direct() }
		w.run(7 * time.Second)
		w.want(t, false, "without UDP")

		w.run(time.Duration(random.IntN(60_000)) * time.Millisecond)
		lost := w.a.current.link
		w.carries = func(r route, _ int) bool { return !r.direct() && r.link != lost }
		w.run(7 * time.Second)
		if w.want(t, false, "without a server"); w.a.current.link == lost || w.b.current.link == lost {
			t.Fatal("the relay that is gone is still in use")
		}
		w.carries = func(route, int) bool { return true }
		w.run(searchSlow + time.Second)
	}
	if w.a.confirmations != 1 || w.b.confirmations != 1 {
		t.Errorf("WireGuard was reset %d and %d times", w.a.confirmations, w.b.confirmations)
	}
}

func TestAPathThatDropsLargePacketsIsNotUsed(t *testing.T) {
	w := newWorld()
	w.carries = func(r route, size int) bool { return !r.direct() || size < testSize }
	w.run(time.Minute)
	w.want(t, false, "with a small MTU")
}

func TestARestartedPeerIsSetUpAfreshOnce(t *testing.T) {
	w := newWorld()
	w.run(time.Minute)
	w.b.start()
	w.run(2 * time.Second)
	if w.want(t, true, "after a restart"); w.a.confirmations != 2 {
		t.Errorf("it was set up %d times", w.a.confirmations)
	}
}

func TestRepeatedMessagesMoveNothing(t *testing.T) {
	w := newWorld()
	w.carries = func(r route, _ int) bool { return !r.direct() }
	w.run(time.Minute)
	w.b.close()
	w.run(testTick)
	w.b.start()
	w.run(time.Minute)
	stranger := route{address: netip.MustParseAddrPort("203.0.113.9:1")}
	for _, f := range slices.Clone(w.log) {
		if f.to == w.a && w.a.receive(stranger, f.m, w.now) {
			t.Fatal("an old message closed the session")
		}
	}
	w.run(time.Minute)
	if w.want(t, false, "after the repeats"); w.a.find(stranger) != nil || w.a.confirmations != 2 {
		t.Errorf("the stranger's address was learnt (%v), or the peer set up %d times", w.a.find(stranger), w.a.confirmations)
	}
}

func TestANeighbourWithThePeersLANAddressCannotBecomeThePath(t *testing.T) {
	own := netip.MustParseAddr("192.168.1.11")
	f := &finder{node: &testNode{address: netip.AddrPortFrom(own, Port)}}
	for _, c := range []struct {
		pinged, seen string
		learnt, want bool
	}{
		{"192.168.1.10", "192.168.1.11", false, true},
		{"192.168.1.10", "192.0.2.1", false, false}, // passed on to the other shop
		{"192.168.1.10", "192.168.1.10", false, false},
		{"192.0.2.1", "192.168.1.11", true, false}, // and passed back
		{"192.0.2.2", "192.168.1.11", false, true},
		{"192.0.2.2", "192.0.2.1", true, true},
	} {
		p := &path{route: route{address: netip.AddrPortFrom(netip.MustParseAddr(c.pinged), Port)}}
		if c.learnt {
			p.learnt = time.Unix(1, 0)
		}
		if f.unforwarded(p, netip.MustParseAddr(c.seen)) != c.want {
			t.Errorf("%+v", c)
		}
	}
}

func TestAPeerCannotHaveUsSendToManyAddresses(t *testing.T) {
	w := newWorld()
	w.run(time.Second)
	for i := range 1000 {
		ping := message{header{Kind: kindPing}, []netip.AddrPort{netip.AddrPortFrom(netip.MustParseAddr("198.51.100.1"), uint16(1+i))}}
		w.b.send(route{link: w.relays[0]}, ping, 0)
	}
	if w.run(time.Second); len(w.a.sentTo) > maxLearnt+2 {
		t.Errorf("%d addresses were sent to", len(w.a.sentTo))
	}
}

func TestOnlyThePeerCanWriteAMessage(t *testing.T) {
	var keys [3]wgkey.Private
	for i := range keys {
		var err error
		if keys[i], err = wgkey.Ensure(t.TempDir()); err != nil {
			t.Fatal(err)
		}
	}
	between := func(self, peer int) *sealer {
		s, err := newSealer(keys[self], keys[peer].Public())
		if err != nil {
			t.Fatal(err)
		}
		return s
	}
	sent := message{header{Kind: kindPing, Session: 1, Challenge: 9}, []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:7"), netip.MustParseAddrPort("[2001:db8::1]:8")}}
	packet := between(0, 1).seal(sent, testSize)
	id, _ := senderOf(packet)
	if got, ok := between(1, 0).open(packet); !ok || got.Challenge != 9 || !slices.Equal(got.addresses, sent.addresses) || id != keys[0].Public().ID() || len(packet) != testSize {
		t.Fatalf("got %+v in %d bytes", got, len(packet))
	}
	if _, ok := between(0, 1).open(packet); ok {
		t.Error("a message could be sent back to its author")
	}
	if _, ok := between(1, 0).open(between(2, 1).seal(sent, 0)); ok {
		t.Error("a third node could write as the peer")
	}
}

func FuzzParseMessage(f *testing.F) {
	f.Add(message{header{Kind: kindPong, Session: 1}, []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:7")}}.append(nil, 100))
	f.Fuzz(func(t *testing.T, plain []byte) {
		// Any value but 0 in the second byte reads as true.
		if m, ok := parseMessage(plain); ok && !bytes.HasPrefix(plain[2:], m.append(nil, 0)[2:]) {
			t.Errorf("%x was read as %+v", plain, m)
		}
	})
}
