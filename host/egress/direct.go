package egress

import (
	"context"
	"errors"
	"net"
	"net/url"
	"os"
	"syscall"
	"time"

	"github.com/postern-project/postern/host/internal/webproxy"
	"github.com/postern-project/postern/sdk"
)

// direct dials from this host. Only addresses that the chain has seen are
// dialled, so a name cannot bypass a policy.
func (a *attempt) direct(ctx context.Context, p candidate, v verdict, route Route) outcome {
	route.Via, route.Agent = ViaDirect, ""
	proxy, err := a.proxyFor(p)
	switch {
	case err != nil:
		return failed(fail(ReasonDialFailed, HopServerToDest, "dialing %s directly failed: %v", route.Destination, err).on(route))
	case p.IP.IsValid():
		return a.dialDirect(ctx, p, v, route, proxy)
	case p.named:
		return a.resolve(ctx, p, v, route, proxy)
	}
	return failed(fail(ReasonNoRoute, HopIndex, "policy %s would dial %s directly, but the node's claim to its address is refused", route.Module, route.Destination).
		cure("see postern status; only a tunnel reaches this node").on(route))
}

func (a *attempt) dialDirect(ctx context.Context, p candidate, v verdict, route Route, proxy *url.URL) outcome {
	if proxy != nil {
		route.Proxy = proxy.Host
	}
	a.dials.Add(1)
	began := time.Now()
	o := outcome{link: link{route: route}}
	if !a.dry {
		if a.debugging(ctx) {
			a.log.Debug("Tunnel server egress proxy dialing "+route.Address+" directly", "target", a.asked.String(), "policy", route.Module)
		}
		var err error
		if o.stream, err = a.open(ctx, route.Address, proxy); err != nil {
			o = failed(a.directFailure(ctx, p, v, route, err).on(route))
		}
	}
	a.trace.dialled(v.step, route, began, o.failure)
	return o
}

func (a *attempt) open(ctx context.Context, address string, proxy *url.URL) (Stream, error) {
	if proxy == nil {
		return a.network.Dial(ctx, address)
	}
	if a.proxyByName.Load() {
		address = a.asked.String()
	}
	conn, err := webproxy.Dial(ctx, proxy, address)
	if err != nil {
		return nil, err
	}
	return newDirectStream(conn), nil
}

func (a *attempt) resolve(ctx context.Context, p candidate, v verdict, route Route, proxy *url.URL) outcome {
	// A proxy admits by name, and may be all that can resolve one. But a custom
	// policy that answers direct may count on judging the addresses.
	byName := proxy != nil && v.Builtin()
	a.proxyByName.Store(byName)
	resolving := ctx
	if byName {
		var cancel context.CancelFunc
		resolving, cancel = context.WithTimeout(ctx, a.timing.proxiedDNS)
		defer cancel()
	}
	ips, err := a.network.Resolve(resolving, a.asked.name())
	if len(ips) == 0 && byName {
		return a.dialDirect(ctx, p, v, route, proxy)
	}
	if err != nil || len(ips) == 0 {
		if f := interrupted(ctx, err, HopDNS, "resolving "+a.asked.host); f != nil {
			return failed(f.cure("check the server's DNS").on(route))
		}
		why := "it has no address"
		if dns, ok := errors.AsType[*net.DNSError](err); ok {
			why = dns.Err
		}
		return failed(fail(ReasonUnresolved, HopDNS, "%s is not routed as a node's name, and the server cannot resolve it: %s", a.asked.host, why).
			cure("check the name and the server's DNS, which does not know the cluster's own names").on(route))
	}
	o := a.race(ctx, len(ips), "addresses of "+a.asked.host, func(ctx context.Context, i int) outcome {
		return a.toAddress(ctx, ips[i].Unmap().WithZone(""))
	})
	if o.failure == nil && route.Fallback && o.route.Via == ViaDirect {
		o.route.Fallback = true
	}
	return o
}

func (a *attempt) directFailure(ctx context.Context, p candidate, v verdict, route Route, err error) *Failure {
	f := interrupted(ctx, err, HopServerToDest, "dialing "+route.Destination.String()+" directly")
	if f == nil {
		// The wrappers only repeat the address.
		if errno, ok := errors.AsType[syscall.Errno](err); ok && route.Proxy == "" {
			err = errno
		}
		f = fail(ReasonDialFailed, HopServerToDest, "dialing %s directly failed: %v", route.Destination, err)
	}
	switch {
	case route.Proxy != "":
		return f
	case p.Kind == sdk.KindOther && p.Service != nil:
		return f.cure("service %s/%s has no TCP port %d", p.Service.Namespace, p.Service.Name, p.Port)
	case errors.Is(err, syscall.ECONNREFUSED):
		return f.cure("check that something listens on that port")
	case a.caller == sdk.CallerControlPlane && p.service == nil && v.Builtin():
		return f.cure("check the server's routes and firewalls; a webhook given by URL is tunnelled only if that names a Service's ClusterIP")
	case !v.Builtin() || route.Node != "" && route.Node == a.self.NodeName:
	case a.mode() == sdk.ModeDisabled && p.Kind == sdk.KindKubelet:
		return f.cure("if this server has no route to nodes, set egress-selector-mode to agent, pod or cluster")
	case (a.mode() == sdk.ModeDisabled || a.mode() == sdk.ModeAgent) && (p.Kind != sdk.KindOther || p.InClusterCIDR):
		return f.cure("if this server has no route to pods, set egress-selector-mode to pod or cluster")
	}
	return f.cure("check the server's routes and firewalls")
}

// interrupted returns the failure of work that ran out of time or was given
// up, and nil for any other error.
func interrupted(ctx context.Context, err error, hop Hop, doing string) *Failure {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return fail(ReasonCanceled, hop, "%s was cancelled", doing)
	case ctx.Err() != nil, errors.Is(err, context.DeadlineExceeded), os.IsTimeout(err):
		return fail(ReasonTimeout, hop, "%s timed out", doing)
	}
	return nil
}
