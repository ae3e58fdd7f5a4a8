// Package route holds the rules that the built-in policies share.
package route

import "github.com/postern-project/postern/sdk"

// Outside is the answer for a destination that is no part of the cluster.
func Outside() sdk.Decision { return sdk.Direct("not a node or a pod") }

func own() sdk.Decision { return sdk.Direct("on this server's own node") }

// Register makes p the module's policy, with the rankers that every mode shares.
func Register(p sdk.Policy) {
	sdk.Register(p)
	sdk.ReuseRequests()
	sdk.RegisterRanker(sdk.RankingEndpoints, rankEndpoint)
	sdk.RegisterRanker(sdk.RankingOwners, rankOwner)
}

// rankEndpoint prefers an endpoint whose dial is likely to be answered.
func rankEndpoint(r *sdk.Request) int32 {
	if r.Node.Local || r.Node.Responsive {
		return 1
	}
	return 0
}

// rankOwner passes over a node that nobody hears from, since the Node of a
// machine that was replaced may linger for ever. Of the rest, it prefers one
// with a pod that declares the port. A slow link is no reason to pick another.
func rankOwner(r *sdk.Request) int32 {
	switch {
	case r.Node.Silent && !r.Node.Connected:
		return 0
	case r.Pod.Name == "":
		return 1
	}
	return 2
}

// Kubelet routes to a node's kubelet. It never falls back to a direct dial.
func Kubelet(r *sdk.Request) sdk.Decision {
	switch {
	case r.Node.Local:
		return own()
	case r.CanRelay:
		return relay()
	}
	return sdk.Tunnel(r.Node.Name, "the node's kubelet")
}

func relay() sdk.Decision { return sdk.Relay("relayed, since its node has no agent") }

// PodTraffic routes to a pod or a port on node.
func PodTraffic(r *sdk.Request, node sdk.Node, reason string) sdk.Decision {
	switch {
	case node.Local:
		return own()
	case !node.TakesPodTraffic && canDialDirectly(r):
		return sdk.Direct("node " + node.Name + " takes no pod traffic, and this server is on the pod network")
	case r.CanRelay:
		return relay()
	case node.TakesPodTraffic:
		return WithFallback(r, sdk.Tunnel(node.Name, reason))
	}
	return sdk.Unavailable("node " + node.Name + " has no agent that takes pod traffic")
}

// WithFallback allows a direct dial only where one can work.
func WithFallback(r *sdk.Request, d sdk.Decision) sdk.Decision {
	d.Fallback = canDialDirectly(r)
	return d
}

// canDialDirectly holds on the pod network, for an address that means one machine.
func canDialDirectly(r *sdk.Request) bool { return r.ServerIsNode && !r.SharedAddress }

// Pods is the rule of the modes that tunnel pod traffic. They differ only in
// unclaimed, which decides an address in the cluster CIDR that no known pod has.
func Pods(unclaimed sdk.Policy) sdk.Policy {
	return func(r *sdk.Request) sdk.Decision {
		switch {
		case r.Kind == sdk.KindService:
			return sdk.Pass()
		case r.Kind == sdk.KindKubelet:
			return Kubelet(r)
		case r.Kind == sdk.KindPod:
			return PodTraffic(r, r.Node, "the pod's node")
		case r.Kind == sdk.KindNodePort:
			return PodTraffic(r, r.Node, "a port of the node")
		case !r.InClusterCIDR:
			return Outside()
		case r.Caller == sdk.CallerControlPlane:
			return sdk.Direct("the controlplane selection is tunnelled only to a Service's endpoints")
		case r.CIDRNode.Local:
			return own()
		}
		return unclaimed(r)
	}
}
