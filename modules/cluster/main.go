// Command cluster is the built-in policy that tunnels to nodes and to the whole
// cluster CIDR.
package main

import (
	"github.com/postern-project/postern/modules/internal/route"
	"github.com/postern-project/postern/sdk"
)

func init() {
	route.Register(route.Pods(func(r *sdk.Request) sdk.Decision {
		if r.CIDRNode.Name != "" {
			return route.PodTraffic(r, r.CIDRNode, "in the node's pod CIDR")
		}
		// Not by the egress label: routing must not wait for an API write.
		return route.WithFallback(r, sdk.TunnelAny("", "in the cluster CIDR"))
	}))
}

func main() {}
