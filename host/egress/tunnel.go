package egress

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/sdk"
)

const noAgentCure = "check that postern agent runs on %s and can reach this server"

// tunnel carries out a decision to tunnel, with its fallback if it has one.
func (a *attempt) tunnel(ctx context.Context, p candidate, v verdict, route Route) outcome {
	route.Via = ViaTunnel
	switch {
	case !v.Fallback:
		return a.viaAgents(ctx, p, v, route)
	case a.dry || v.Action != sdk.ActionTunnel || a.connected(v.Node) || !a.tunnels.Expected(v.Node):
		return a.withFallback(ctx, p, v, route)
	}
	// The agent may be restarting, and a fallback that leads nowhere must not cost the wait for it.
	tunnelOnly := v
	tunnelOnly.Fallback = false
	return a.race(ctx, 2, "ways", func(ctx context.Context, i int) outcome {
		if i == 0 {
			return a.withFallback(ctx, p, v, route)
		}
		return a.viaAgents(ctx, p, tunnelOnly, route)
	})
}

func (a *attempt) withFallback(ctx context.Context, p candidate, v verdict, route Route) outcome {
	limited, cancel := context.WithTimeout(ctx, a.timing.fallback)
	o := a.viaAgents(limited, p, v, route)
	cancel()
	// A refusal, or the destination's own answer, came through a tunnel that works.
	if o.failure == nil || o.failure.Reason == ReasonAgentRefused || o.failure.Reason == ReasonDialFailed || ctx.Err() != nil {
		return o
	}
	if a.trace == nil {
		a.tracker.metrics.fallbacks.Inc()
		if a.debugging(ctx) || a.fallbackLog.Allow() {
			a.log.Warn("Tunnel server egress proxy falling back to a direct dial", "address", route.Address, "policy", route.Module, "cause", o.failure.Cause)
		}
	}
	route.Fallback = true
	direct := a.direct(ctx, p, v, route)
	if direct.failure == nil {
		return direct
	}
	both := *direct.failure
	both.Cause, both.Cure = o.failure.Cause+"; as a fallback, "+both.Cause, o.failure.Cure
	return failed(&both)
}

func (a *attempt) viaAgents(ctx context.Context, p candidate, v verdict, route Route) outcome {
	if v.Action == sdk.ActionTunnel {
		return a.viaAgent(ctx, p, v, route, v.Node)
	}
	nodes := a.matching(v.Selector)
	if len(nodes) == 0 {
		f := fail(ReasonNoAgent, HopServerToAgent, "no agent is connected on any node%s, as policy %s needs for %s", matching(v.Decision.Selector), route.Module, route.Destination).
			cure("see postern status for the agents, and kubectl get nodes --show-labels").on(route).retry(a.timing.agent)
		a.trace.dialled(v.step, route, time.Now(), f)
		return failed(f)
	}
	return a.race(ctx, len(nodes), "connected nodes"+matching(v.Decision.Selector), func(ctx context.Context, i int) outcome {
		return a.viaAgent(ctx, p, v, route, nodes[i])
	})
}

func matching(selector string) string {
	if selector == "" {
		return ""
	}
	return " matching " + selector
}

// matching returns the connected nodes that the selector takes, in the order to try them.
func (r *Router) matching(selector labels.Selector) []string {
	var names []string
	for _, n := range r.index.Nodes() {
		if selector.Matches(n.Labels) && r.connected(n.Name) {
			names = append(names, n.Name)
		}
	}
	order(names, r.responsive)
	return names
}

func (a *attempt) viaAgent(ctx context.Context, p candidate, v verdict, route Route, node string) outcome {
	route.Agent = node
	a.dials.Add(1)
	began := time.Now()
	o := outcome{link: link{route: route}}
	var err error
	switch {
	case (a.dry || v.Fallback) && !a.connected(node):
		// With another way at hand, there is no reason to wait for the agent.
		err = tunnel.ErrNoAgent
	case !a.dry:
		if a.debugging(ctx) {
			a.log.Debug("Tunnel server egress proxy dialing "+route.Address+" via Session to "+node, "target", a.asked.String(), "policy", route.Module)
		}
		o.stream, err = a.tunnels.Dial(ctx, node, tunnel.Target{Address: route.Address, Kubelet: p.Kind == sdk.KindKubelet && node == route.Node})
	}
	if err != nil {
		o = failed(a.tunnelFailure(route, err).on(route))
	}
	a.trace.dialled(v.step, route, began, o.failure)
	return o
}

func (a *attempt) tunnelFailure(route Route, err error) *Failure {
	node, to, detail := route.Agent, route.Destination, ""
	if dial, ok := errors.AsType[*tunnel.DialError](err); ok {
		detail = because(dial.Detail)
	}
	switch {
	case errors.Is(err, context.Canceled):
		return fail(ReasonCanceled, HopServerToAgent, "dialing %s through agent %s was cancelled", to, node)
	case errors.Is(err, tunnel.ErrNoAgent):
		return fail(ReasonNoAgent, HopServerToAgent, "no agent is connected for node %s to reach %s%s", node, to, detail).cure(noAgentCure, node)
	case errors.Is(err, tunnel.ErrRefused):
		return fail(ReasonAgentRefused, HopAgent, "agent %s refused %s%s", node, to, detail)
	case errors.Is(err, tunnel.ErrLimit):
		return fail(ReasonOverloaded, HopServerToAgent, "the tunnel to %s has no room for %s%s", node, to, detail).
			cure("see postern connections for what fills it")
	case !errors.Is(err, tunnel.ErrTimeout):
		return fail(ReasonDialFailed, HopAgentToDest, "agent %s could not dial %s%s", node, to, detail).
			cure("check on the node that something listens there")
	}
	if agent := a.agentState(node); agent.Late || !agent.Connected {
		return fail(ReasonTimeout, HopServerToAgent, "dialing %s through agent %s timed out%s", to, node, detail).
			cure("check the network between the node and this server")
	}
	return fail(ReasonTimeout, HopAgentToDest, "dialing %s through agent %s timed out%s", to, node, detail).
		cure("check the firewalls and network policies between the node and that address")
}
