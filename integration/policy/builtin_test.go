//go:build linux

package policy

import (
	"log/slog"
	"net/netip"
	"slices"
	"testing"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/sdk"
)

func TestBuiltinModulesFollowTheRoutingTable(t *testing.T) {
	const (
		direct      = "direct"
		tunnel      = "tunnel edge"
		orDirect    = "tunnel edge or direct"
		unavailable = "unavailable"
		relay       = "relay"
		pass        = "pass"
	)
	edge := sdk.Node{Name: "edge", Connected: true, TakesPodTraffic: true}
	plain := sdk.Node{Name: "edge", Connected: true}
	absent := sdk.Node{Name: "edge"}
	own := sdk.Node{Name: "server", Local: true, Connected: true, TakesPodTraffic: true}
	modes := [4]sdk.Mode{sdk.ModeDisabled, sdk.ModeAgent, sdk.ModePod, sdk.ModeCluster}
	rows := []struct {
		name    string
		request sdk.Request
		want    [4]string
	}{
		{"kubelet", sdk.Request{Kind: sdk.KindKubelet, Node: plain}, [4]string{direct, tunnel, tunnel, tunnel}},
		{"kubelet never falls back", sdk.Request{Kind: sdk.KindKubelet, Node: edge, ServerIsNode: true}, [4]string{direct, tunnel, tunnel, tunnel}},
		{"pod", sdk.Request{Kind: sdk.KindPod, Node: edge, InClusterCIDR: true}, [4]string{direct, direct, tunnel, tunnel}},
		{"pod in another node's CIDR", sdk.Request{Kind: sdk.KindPod, Node: edge, InClusterCIDR: true, CIDRNode: own}, [4]string{direct, direct, tunnel, tunnel}},
		{"pod, from a node", sdk.Request{Kind: sdk.KindPod, Node: edge, ServerIsNode: true}, [4]string{direct, direct, orDirect, orDirect}},
		{"pod without pod traffic", sdk.Request{Kind: sdk.KindPod, Node: plain}, [4]string{direct, direct, unavailable, unavailable}},
		{"pod without pod traffic, from a node", sdk.Request{Kind: sdk.KindPod, Node: plain, ServerIsNode: true}, [4]string{direct, direct, direct, direct}},
		{"node port", sdk.Request{Kind: sdk.KindNodePort, Node: edge}, [4]string{direct, direct, tunnel, tunnel}},
		{"node port without pod traffic", sdk.Request{Kind: sdk.KindNodePort, Node: plain}, [4]string{direct, direct, unavailable, unavailable}},
		{"Service", sdk.Request{Kind: sdk.KindService}, [4]string{direct, pass, pass, pass}},
		{"in a pod CIDR", sdk.Request{InClusterCIDR: true, CIDRNode: edge}, [4]string{direct, direct, unavailable, tunnel}},
		{"in the cluster CIDR only", sdk.Request{InClusterCIDR: true}, [4]string{direct, direct, unavailable, "tunnel-any"}},
		{"own kubelet", sdk.Request{Kind: sdk.KindKubelet, Node: own, ServerIsNode: true}, [4]string{direct, direct, direct, direct}},
		{"own pod", sdk.Request{Kind: sdk.KindPod, Node: own, ServerIsNode: true}, [4]string{direct, direct, direct, direct}},
		{"own pod CIDR", sdk.Request{InClusterCIDR: true, CIDRNode: own, ServerIsNode: true}, [4]string{direct, direct, direct, direct}},
		{"a shared address is never dialled in a tunnel's place", sdk.Request{Kind: sdk.KindNodePort, Node: edge, ServerIsNode: true, SharedAddress: true}, [4]string{direct, direct, tunnel, tunnel}},
		{"kubelet with a relay", sdk.Request{Kind: sdk.KindKubelet, Node: absent, CanRelay: true}, [4]string{direct, relay, relay, relay}},
		{"pod with a relay", sdk.Request{Kind: sdk.KindPod, Node: absent, CanRelay: true}, [4]string{direct, direct, relay, relay}},
		{"pod CIDR with a relay", sdk.Request{InClusterCIDR: true, CIDRNode: absent, CanRelay: true}, [4]string{direct, direct, unavailable, relay}},
		{"controlplane, in the cluster CIDR", sdk.Request{InClusterCIDR: true, Caller: sdk.CallerControlPlane}, [4]string{direct, direct, direct, direct}},
		{"controlplane, to an endpoint", sdk.Request{Kind: sdk.KindPod, Node: edge, Caller: sdk.CallerControlPlane}, [4]string{direct, direct, tunnel, tunnel}},
		{"anything else", sdk.Request{}, [4]string{direct, direct, direct, direct}},
	}
	for column, mode := range modes {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			cfg := &config.Config{Egress: config.Egress{EgressSelectorMode: config.Mode(mode), PluginsDir: t.TempDir()}}
			chain := policy.New(config.NewLive(cfg), "", slog.New(slog.DiscardHandler))
			defer chain.Close()
			chain.Reload()
			checkBuiltinRanks(t, chain)
			for _, row := range rows {
				for _, ip := range []string{"10.42.1.7", "fd00:42::7"} {
					r := row.request
					r.Host, r.IP, r.Port, r.Mode = ip, netip.MustParseAddr(ip), 443, mode
					verdict := chain.Decide(&r)
					if verdict.Err != nil {
						t.Fatal(verdict.Err)
					}
					if verdict.Action != sdk.ActionPass && (verdict.Reason == "" || verdict.Module != "builtin/"+string(mode)) {
						t.Errorf("%s: module %q gave the reason %q", row.name, verdict.Module, verdict.Reason)
					}
					if verdict.Reason = ""; verdict.String() != row.want[column] {
						t.Errorf("%s at %s: got %s, want %s", row.name, ip, verdict, row.want[column])
					}
				}
			}
		})
	}
}

func checkBuiltinRanks(t *testing.T, chain *policy.Chain) {
	t.Helper()
	candidates := []*sdk.Request{
		{Node: sdk.Node{Name: "stale", Silent: true}, Pod: sdk.Pod{Name: "left-over"}},
		{Node: sdk.Node{Name: "late", Connected: true}},
		{Node: sdk.Node{Name: "well", Connected: true, Responsive: true}},
		{Node: sdk.Node{Name: "own", Local: true}},
		{Node: sdk.Node{Name: "declares the port"}, Pod: sdk.Pod{Name: "exporter"}},
	}
	for ranking, want := range map[sdk.Ranking][]int{sdk.RankingEndpoints: {2, 2, 0, 0, 2}, sdk.RankingOwners: {4, 1, 1, 1, 0}} {
		for _, r := range candidates {
			r.Ranking = ranking
		}
		if got := chain.Rank(candidates); !slices.Equal(got, want) {
			t.Errorf("the places of %s are %v, want %v", ranking, got, want)
		}
	}
}
