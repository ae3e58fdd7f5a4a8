package egress

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/sdk"
)

// An attempt is one connection on its way from a target to a stream. It turns
// addresses into facts, asks the chain, and does as it is told: no routing
// rule lives here. Its methods run concurrently during a race.
type attempt struct {
	*Router

	query
	trace *trace // nil unless explaining
	dry   bool   // decide, but neither wait nor dial
	began time.Time
	dials atomic.Int32
	// proxyByName is set if a proxy may resolve the name that was asked for.
	proxyByName atomic.Bool
}

// run connects, asking again as the cluster changes while that may help.
func (a *attempt) run(ctx context.Context) outcome {
	if f := a.awaitSync(ctx); f != nil {
		return failed(f)
	}
	a.began = time.Now()
	pause := backoff.ExponentialBackOff{InitialInterval: a.timing.reask, Multiplier: 2, MaxInterval: 10 * a.timing.reask}
	for {
		index, agents := a.index.Changed(), a.tunnels.Changed()
		a.trace.restart()
		o := a.toTarget(ctx)
		if o.failure == nil || o.failure.retryFor == 0 || a.dry {
			return o
		}
		wait, cancel := context.WithDeadline(ctx, a.began.Add(o.failure.retryFor))
		select {
		case <-index:
		case <-agents:
		case <-wait.Done():
		}
		// A busy cluster changes all the time.
		select {
		case <-time.After(pause.NextBackOff()):
		case <-wait.Done():
		}
		expired := wait.Err() != nil
		cancel()
		if expired {
			return o
		}
	}
}

func (a *attempt) awaitSync(ctx context.Context) *Failure {
	if !a.hasSynced() && !a.dry {
		select {
		case <-a.synced:
		case <-time.After(a.timing.sync):
		case <-ctx.Done():
		}
	}
	if a.hasSynced() {
		return nil
	}
	return notReady(a.asked.String())
}

func (r *Router) hasSynced() bool {
	select {
	case <-r.synced:
		return true
	default:
		return false
	}
}

func notReady(what string) *Failure {
	return fail(ReasonNotReady, HopIndex, "not ready: the route index has not synced with the API server, so the route to %s is not known yet", what).
		cure("try again shortly; if it lasts, the server's log says what it waits for")
}

func (a *attempt) mayDial(ctx context.Context) bool {
	return ctx.Err() == nil && a.dials.Load() < maxDials
}

func (a *attempt) toTarget(ctx context.Context) outcome {
	if a.asked.ip.IsValid() {
		return a.toAddress(ctx, a.asked.ip)
	}
	p := candidate{Match: routes.Match{Port: a.asked.port}, named: true}
	if a.caller != sdk.CallerControlPlane {
		p.Match, _ = a.index.LookupName(a.asked.host, a.asked.port)
	}
	return a.toCandidate(ctx, p)
}

func (a *attempt) toAddress(ctx context.Context, ip netip.Addr) outcome {
	at := netip.AddrPortFrom(ip, a.asked.port)
	m := a.lookup(at)
	if m.Kind == sdk.KindOther && m.InServiceCIDR && !a.dry {
		m = a.awaitService(ctx, at)
	}
	return a.toCandidate(ctx, candidateOf(m))
}

// awaitService gives the index a moment to hear of a new Service, whose
// ClusterIP would else be dialled directly on a guess.
func (a *attempt) awaitService(ctx context.Context, at netip.AddrPort) routes.Match {
	ctx, cancel := context.WithDeadline(ctx, a.began.Add(a.timing.newService))
	defer cancel()
	for {
		changed := a.index.Changed()
		if m := a.lookup(at); m.Kind != sdk.KindOther || ctx.Err() != nil {
			return m
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

func (a *attempt) toCandidate(ctx context.Context, p candidate) outcome {
	if len(p.Rivals) > 0 {
		return a.toShared(ctx, p)
	}
	return a.carryOut(ctx, p, a.decide(p)).after(p)
}

// A verdict is the chain's answer on a candidate, and where to note what came of it.
type verdict struct {
	policy.Verdict

	step *Step // nil unless explaining
}

func (a *attempt) decide(p candidate) verdict {
	request := a.request(a.query, p)
	if a.trace == nil {
		return verdict{Verdict: a.chain.Decide(request)}
	}
	v, answers := a.chain.Explain(request)
	return verdict{Verdict: v, step: a.trace.decided(p.destination(a.asked), request, answers)}
}

func (a *attempt) carryOut(ctx context.Context, p candidate, v verdict) outcome {
	route := Route{Destination: p.destination(a.asked), Module: v.Module, Why: v.Reason}
	switch {
	case v.Err != nil:
		return failed(fail(ReasonPolicyFailed, HopPolicy, "no decision on %s: %v", route.Destination, v.Err).
			cure("see postern policy ls").on(route))
	case v.Action == sdk.ActionDeny:
		return failed(fail(ReasonPolicyDenied, HopPolicy, "policy %s denied %s%s", v.Module, route.Destination, because(v.Reason)).on(route))
	case v.Action == sdk.ActionUnavailable:
		return failed(a.unavailable(p, route))
	case v.Action == sdk.ActionDirect:
		return a.direct(ctx, p, v, route)
	case v.Action == sdk.ActionTunnel || v.Action == sdk.ActionTunnelAny:
		return a.tunnel(ctx, p, v, route)
	case v.Action == sdk.ActionRelay:
		return a.relay(ctx, p, v, route)
	case v.Action == sdk.ActionPass && p.Kind == sdk.KindService:
		return a.toEndpoints(ctx, p, route)
	}
	return failed(fail(ReasonPolicyFailed, HopPolicy, "no policy decided on %s", route.Destination).cure("see postern policy ls").on(route))
}

func (a *attempt) unavailable(p candidate, route Route) *Failure {
	f := fail(ReasonNoRoute, HopPolicy, "policy %s has no route to %s%s", route.Module, route.Destination, because(route.Why)).on(route)
	node := route.Node
	if node == "" && p.CIDRNode != nil && a.mode() == sdk.ModeCluster {
		node = p.CIDRNode.Name
	}
	if node == "" || a.connected(node) {
		return f.retry(a.timing.index)
	}
	f = fail(ReasonNoAgent, HopServerToAgent, "no agent is connected for node %s, and %s", node, f.Cause).cure(noAgentCure, node).on(route)
	if a.tunnels.Expected(node) {
		return f.retry(a.timing.agent)
	}
	return f.retry(a.timing.index)
}

func because(reason string) string {
	if reason == "" {
		return ""
	}
	return ": " + reason
}
