package egress

import (
	"context"
	"net/netip"
	"slices"

	"github.com/postern-project/postern/sdk"
)

// Relays returns the nodes whose agents offer to dial dest for a node that has none.
type Relays func(dest netip.AddrPort) []string

// relaysFor returns, in the order to try them, the agents that may relay
// where a built-in policy wants one that is absent. A custom policy's decision is final.
func (a *attempt) relaysFor(p candidate, v verdict) []string {
	if a.relays == nil || v.Err != nil || !p.IP.IsValid() || !v.Builtin() ||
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
	order(relays, a.responsive)
	return relays
}

func (a *attempt) relay(ctx context.Context, p candidate, v verdict, route Route, relays []string) outcome {
	route.Via, route.Why = ViaTunnel, "relayed, since its node has no agent"
	return a.race(ctx, len(relays), "relays", func(ctx context.Context, i int) outcome {
		return a.viaAgent(ctx, p, v, route, relays[i])
	})
}
