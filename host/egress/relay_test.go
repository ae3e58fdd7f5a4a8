package egress

import (
	"net/netip"
	"testing"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/sdk"
)

type builtinChain struct{ Chain }

func (c builtinChain) Decide(r *sdk.Request) policy.Verdict {
	v := c.Chain.Decide(r)
	v.Module = "builtin/pod"
	return v
}

func TestARelayStandsInOnlyForABuiltInPolicysAbsentAgent(t *testing.T) {
	w := newWorld(t)
	w.relays = func(netip.AddrPort) []string { return []string{"never-connected", "a"} }
	w.chain = builtinChain{w.chain}
	if route, _ := w.reach("10.42.2.5:80"); route.Agent != "b" {
		t.Errorf("with its own agent up, it went %s", route.Way())
	}
	w.dropAgent("b")
	for _, target := range []string{"10.42.2.5:80", "b:10250"} {
		if route, _ := w.reach(target); route.Agent != "a" || route.Node != "b" {
			t.Errorf("%s went %s", target, route.Way())
		}
	}
	w.policy = func(*sdk.Request) sdk.Decision { return sdk.Deny("no") }
	w.miss("10.42.2.5:80", ReasonPolicyDenied)
	w.policy, w.chain = followFacts, fakeChain{w}
	w.miss("10.42.2.5:80", ReasonNoAgent)
}
