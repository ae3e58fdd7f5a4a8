// Package route holds the rules that the built-in policies share.
package route

import "github.com/postern-project/postern/sdk"

// Outside is the answer for a destination that is no part of the cluster.
func Outside() sdk.Decision { return sdk.Direct("not a node or a pod") }

func own() sdk.Decision { return sdk.Direct("on this server's own node") }

// Kubelet routes to a node's kubelet. It never falls back to a direct dial.
func Kubelet(node sdk.Node) sdk.Decision {
	if node.Local {
		return own()
	}
	return sdk.Tunnel(node.Name, "the node's kubelet")
}

// PodTraffic routes to a pod or a port on node.
func PodTraffic(r *sdk.Request, node sdk.Node, reason string) sdk.Decision {
	switch {
	case node.Local:
		return own()
	case node.TakesPodTraffic:
		return WithFallback(r, sdk.Tunnel(node.Name, reason))
	case r.ServerIsNode:
		return sdk.Direct("node " + node.Name + " takes no pod traffic, and this server is on the pod network")
	}
	return sdk.Unavailable("node " + node.Name + " has no agent that takes pod traffic")
}

// WithFallback allows a direct dial only where one can work: on the pod network.
func WithFallback(r *sdk.Request, d sdk.Decision) sdk.Decision {
	d.Fallback = r.ServerIsNode
	return d
}

// Pods is the rule of the modes that tunnel pod traffic. They differ only in
// unclaimed, which decides an address in the cluster CIDR that no known pod has.
func Pods(unclaimed sdk.Policy) sdk.Policy {
	return func(r *sdk.Request) sdk.Decision {
		switch {
		case r.Kind == sdk.KindService:
			return sdk.Pass()
		case r.Kind == sdk.KindKubelet:
			return Kubelet(r.Node)
		case r.Kind == sdk.KindPod:
			return PodTraffic(r, r.Node, "the pod's node")
		case r.Kind == sdk.KindNodePort:
			return PodTraffic(r, r.Node, "a port of the node")
		case !r.InClusterCIDR:
			return Outside()
		case r.CIDRNode.Local:
			return own()
		}
		return unclaimed(r)
	}
}
