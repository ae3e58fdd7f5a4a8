package egress

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	"github.com/postern-project/postern/sdk"
)

// Relays returns the nodes whose agents offer to dial dest for a node that has none.
type Relays func(dest netip.AddrPort) []string

// relaysFor returns, in the order to try them, the agents that may stand in
// where a built-in policy wants one that is absent. A custom policy's word stands.
func (a *attempt) relaysFor(p place, v ruling) []string {
	if a.relays == nil || v.Err != nil || !p.IP.IsValid() || !strings.HasPrefix(v.Module, "builtin/") ||
		v.Action != sdk.ActionTunnel && v.Action != sdk.ActionUnavailable {
		return nil
	}
	owner := p.nodeName()
	if owner == "" && p.CIDRNode != nil && a.mode() == sdk.ModeCluster {
		owner = p.CIDRNode.Name
	}
	if owner == "" || a.connected(owner) {
		return nil
	}
	relays := slices.DeleteFunc(a.relays(netip.AddrPortFrom(p.IP, p.Port)), func(node string) bool { return !a.connected(node) })
	order(relays, a.sound)
	return relays
}

func (a *attempt) relay(ctx context.Context, p place, v ruling, route Route, relays []string) outcome {
	route.Via, route.Why = ViaTunnel, "relayed, since its node has no agent"
	return a.race(ctx, len(relays), "relays", func(ctx context.Context, i int) outcome {
		return a.viaAgent(ctx, p, v, route, relays[i])
	})
}
