package mesh

import (
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/tuntest"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
)

// stoppedMesh has no loop, so that the test can take its place, and one peer with no address.
func stoppedMesh(t *testing.T) (*Mesh, *peer, wgkey.Private) {
	own, err := wgkey.Ensure(t.TempDir())
	other, otherErr := wgkey.Ensure(t.TempDir())
	socket, socketErr := listen(0)
	if err != nil || otherErr != nil || socketErr != nil {
		t.Fatal(err, otherErr, socketErr)
	}
	m, err := newMesh(Options{MTU: 1420, Key: own, Metrics: NewMetrics(), Log: slog.New(slog.DiscardHandler)}, socket, tuntest.NewChannelTUN().TUN())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(m.Close)
	m.directory.Store(m.directory.Load().next(own, map[string]peers.Peer{
		"b": {Name: "b", Key: other.Public(), PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.42.2.0/24")}},
	}))
	return m, m.directory.Load().byName["b"], other
}

func TestAPeerIsSetUpAtFirstUseAndDroppedWhenIdle(t *testing.T) {
	m, p, _ := stoppedMesh(t)
	if p.active() != nil {
		t.Fatal("a peer that is only known has a session")
	}
	for range 1000 {
		m.await(p, make([]byte, 100))
	}
	s, now := p.active(), time.Now()
	inDevice := func() bool { return m.device.LookupPeer(device.NoisePublicKey(p.Key)) != nil }
	if len(s.held) != maxHeld || inDevice() {
		t.Errorf("a peer that has not answered holds %d packets; in WireGuard: %t", len(s.held), inDevice())
	}
	if m.tick(now.Add(unreachableAfter)); s.held != nil || !s.state(now.Add(unreachableAfter)).Unreachable {
		t.Error("it still holds packets, or does not count as unreachable")
	}
	s.confirmed(route{address: netip.MustParseAddrPort("127.0.0.1:9")})
	s.used.Store(true)
	m.tick(now.Add(idleAfter))
	if m.tick(now.Add(2 * idleAfter)); p.active() != s || !inDevice() {
		t.Fatal("a peer in use was dropped")
	}
	if m.tick(now.Add(2*idleAfter + time.Second)); p.active() != nil || inDevice() || len(m.sessions) > 0 {
		t.Error("an idle peer was kept")
	}
}

func TestAFloodOfRepeatedMessagesDoesNotCrowdOutThePeer(t *testing.T) {
	m, p, key := stoppedMesh(t)
	keys, err := newSealer(key, m.options.Key.Public())
	if err != nil {
		t.Fatal(err)
	}
	packet, b := keys.seal(message{header: header{Kind: kindPing, Session: 1}}, 0), &bind{Mesh: m}
	proved := netip.MustParseAddrPort("127.0.0.1:9")
	m.sessionWith(p, time.Now()).heardFrom(proved)
	for p.fromElsewhere.Tokens() >= 1 {
		b.discovered(p, route{address: netip.MustParseAddrPort("127.0.0.2:9")}, packet)
	}
	before := len(m.events)
	for range 100 {
		b.discovered(p, route{address: proved}, packet)
	}
	if got := len(m.events) - before; got != 100 {
		t.Errorf("%d of the peer's 100 messages were taken", got)
	}
}
