package egress

import (
	"net/netip"
	"testing"

	"github.com/postern-project/postern/sdk"
)

func TestRelayIsOfferedForAnAbsentAgentAndUsedOnlyIfAPolicySaysSo(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.relays = func(netip.AddrPort) []string { return []string{"never-connected", "a"} }
		w.policy = func(r *sdk.Request) sdk.Decision {
			if r.CanRelay {
				return sdk.Relay("")
			}
			return followFacts(r)
		}
		w.reach("10.42.2.5:80")
		w.dropAgent("b")
		w.reach("10.42.2.5:80")
		w.reach("b:10250")
		dialled(t, w, "b 10.42.2.5:80", "a 10.42.2.5:80", "a 192.0.2.2:10250")

		w.policy = followFacts
		w.miss("10.42.2.5:80", ReasonNoAgent, "for node b")
		w.policy, w.relays = always(sdk.Relay("")), nil
		w.miss("10.42.2.5:80", ReasonNoAgent, "offers to relay")
	})
}
