package egress

import (
	"cmp"
	"context"
	"slices"

	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/sdk"
)

// maxRanked bounds the endpoints, picked at random, that one connection has ranked.
const maxRanked = 1024

// ranker is a Chain that also ranks candidates, as *policy.Chain does.
type ranker interface {
	Rank([]*sdk.Request) []int
}

// rank sorts the candidates as the policies rank them, and counts those that share first place.
func (a *attempt) rank(of sdk.Ranking, candidates []candidate) (first int) {
	chain, ok := a.chain.(ranker)
	if !ok || len(candidates) < 2 {
		return len(candidates)
	}
	requests := make([]*sdk.Request, len(candidates))
	for i, p := range candidates {
		requests[i] = a.request(a.query, p)
		requests[i].Ranking = of
	}
	for i, place := range chain.Rank(requests) {
		if candidates[i].place = place; place == 0 {
			first++
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.place, b.place) })
	return first
}

func (a *attempt) toEndpoints(ctx context.Context, p candidate, route Route) outcome {
	endpoints, others := a.index.Endpoints(p.Match)
	if len(endpoints) == 0 {
		return failed(fail(ReasonNoEndpoints, HopIndex, "service %s has no ready endpoint for port %d (%d not ready)", route.Service, p.Port, others).
			cure("check its selector and its pods' readiness").on(route).retry(a.timing.index))
	}
	shuffle(endpoints)
	ranked := make([]candidate, min(len(endpoints), maxRanked))
	for i := range ranked {
		ranked[i] = a.endpoint(p, endpoints[i])
	}
	a.rank(sdk.RankingEndpoints, ranked)
	return a.race(ctx, len(endpoints), "endpoints of service "+route.Service, func(ctx context.Context, i int) outcome {
		if i < len(ranked) {
			return a.toCandidate(ctx, ranked[i])
		}
		return a.toCandidate(ctx, a.endpoint(p, endpoints[i]))
	})
}

// toShared handles an address or a name that several nodes claim.
func (a *attempt) toShared(ctx context.Context, p candidate) outcome {
	owners := make([]candidate, len(p.Rivals))
	for i, n := range p.Rivals {
		owners[i] = p
		owners[i].Match = a.index.OnNode(p.Match, n)
	}
	if owners = owners[:a.rank(sdk.RankingOwners, owners)]; len(owners) == 1 {
		return a.toCandidate(ctx, owners[0])
	}
	var v verdict
	for _, owner := range owners {
		switch v = a.decide(owner); {
		case v.Err != nil || v.Action == sdk.ActionDeny:
			return a.carryOut(ctx, owner, v)
		case v.Action != sdk.ActionDirect:
			return failed(a.ambiguous(p, owners))
		}
	}
	// Whoever owns it, it is dialled directly, so nothing is in doubt.
	return a.carryOut(ctx, p, v).after(owners...)
}

func (a *attempt) ambiguous(p candidate, owners []candidate) *Failure {
	nodes := make([]*routes.Node, len(owners))
	for i, owner := range owners {
		nodes[i] = owner.Node
	}
	f := fail(ReasonAmbiguous, HopIndex, "%s is ambiguous: nodes %s share this address", a.asked, routes.NameSome(nodes)).on(Route{Destination: p.destination(a.asked)})
	if owners[0].Kind == sdk.KindKubelet {
		return f.cure("%s", a.sharedCure())
	}
	return f.cure("reach that port through a Service, or through nodes/proxy, which both name the node")
}

// sharedCure says how to have the API server tell kubelets at one address apart.
func (r *Router) sharedCure() string {
	if r.byAlias {
		return "the servers give each of these Nodes an address of type " + string(routes.AliasAddressType) + "; if one lacks it, their log says why"
	}
	return routes.AmbiguityCure
}
