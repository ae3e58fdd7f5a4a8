package nodesync

import (
	"log/slog"
	"net/netip"
	"testing"

	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/routes"
)

func TestPeersCarryNoRefusedAddress(t *testing.T) {
	p := Publisher{Index: routes.NewIndex(slog.New(slog.DiscardHandler), routes.Networks{
		Service: []netip.Prefix{netip.MustParsePrefix("10.43.0.0/16")},
		Self:    routes.Server{Name: "hq", IPs: []netip.Addr{netip.MustParseAddr("192.168.1.10")}},
	})}
	for ip, kept := range map[string]bool{"192.0.2.5": true, "192.168.1.10": true, "127.0.0.1": false, "169.254.0.7": false, "10.43.0.1": false} {
		refused := map[string]error{}
		got := p.withoutRefusedAddresses([]peers.Peer{{Name: "shop", Addresses: []netip.Addr{netip.MustParseAddr(ip)}}}, refused)
		if (len(got) == 1) != kept || (refused["shop"] == nil) != kept {
			t.Errorf("%s: published %v, refused %v", ip, got, refused)
		}
	}
}
