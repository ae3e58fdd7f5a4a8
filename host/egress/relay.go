package egress

import (
	"context"
	"net/netip"
	"slices"
)

// Relays returns the nodes whose agents offer to dial dest for a node that has none.
type Relays func(dest netip.AddrPort) []string

// relaysFor returns those of them that are connected.
func (r *Router) relaysFor(p candidate) []string {
	if r.relays == nil || !p.IP.IsValid() {
		return nil
	}
	return slices.DeleteFunc(r.relays(netip.AddrPortFrom(p.IP, p.Port)), func(node string) bool { return !r.connected(node) })
}

func (a *attempt) relay(ctx context.Context, p candidate, v verdict, route Route) outcome {
	route.Via = ViaTunnel
	relays := a.relaysFor(p)
	if len(relays) == 0 {
		return failed(fail(ReasonNoAgent, HopServerToAgent, "no connected agent offers to relay to %s, as policy %s needs", route.Destination, route.Module).
			cure("set egress-relay, and add the address to an agent's egress-allow").on(route).retry(a.timing.agent))
	}
	order(relays, a.responsive)
	return a.race(ctx, len(relays), "relays", func(ctx context.Context, i int) outcome {
		return a.viaAgent(ctx, p, v, route, relays[i])
	})
}
