package leases

import (
	"log/slog"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes/fake"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/tunnel"
)

func TestAChangeOfPoliciesReachesTheOtherServersInOneRound(t *testing.T) {
	client, log, now := fake.NewSimpleClientset(), slog.New(slog.DiscardHandler), time.Now()
	roster := func(id string) *Roster { return New(Self{ServerInfo: tunnel.ServerInfo{ID: id}}, "ns", client, log) }
	a, b, older := roster("a"), roster("b"), roster("older")
	chain := policy.New(config.NewLive(&config.Config{Egress: config.Egress{
		EgressSelectorMode: "none to compile", PluginsDir: t.TempDir(), Policies: map[string]config.Policy{"guard": config.DefaultPolicy()},
	}}), "", log)
	defer chain.Close()
	newPolicyPeers(b, chain)
	reports := func() map[string]*policy.Report {
		clear(a.peers) // the fake client sets no resource version
		for _, r := range []*Roster{b, older, a} {
			r.round(t.Context(), now)
		}
		return policyPeers{a}.Reports()
	}
	if got := reports(); got["b"] != nil {
		t.Errorf("before its first load: %+v", got["b"])
	}
	chain.Reload()
	if got := reports(); len(got) != 1 || got["b"] == nil || got["b"].Modules["guard"].State != policy.StateFailed {
		t.Errorf("got %+v", got)
	}
}
