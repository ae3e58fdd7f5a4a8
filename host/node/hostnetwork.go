//go:build linux

package node

import (
	"context"
	"slices"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/images"
	"github.com/postern-project/postern/host/internal/firewall"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/podnet"
)

// proxyExceptions keeps the cluster's own addresses out of a proxy that the programs inherit.
func (n *Node) proxyExceptions() []string {
	c := n.cluster
	own := append(n.self.Names(), nodeinfo.JoinIPs(n.self.IPs()))
	return append(own, nodeinfo.JoinCIDRs(slices.Concat(c.ClusterCIDR, c.ServiceCIDR)), ".svc", "."+c.ClusterDomain)
}

func firewallNeeds(self nodeinfo.Description, cluster join.Cluster) firewall.Needs {
	needs := firewall.Needs{
		Address:  self.PodNetworkAddresses()[0],
		Forward:  cluster.ClusterCIDR,
		Internal: slices.Concat(cluster.ClusterCIDR, cluster.ServiceCIDR),
	}
	switch podnet.Backend(cluster.FlannelBackend) {
	case podnet.VXLAN:
		needs.Ports = []firewall.Port{{Number: 8472, Protocol: firewall.UDP, Use: "vxlan between nodes"}}
	case podnet.WireGuard:
		needs.Ports = []firewall.Port{{Number: 51820, Protocol: firewall.UDP, Use: "direct WireGuard paths", Optional: true}}
	case podnet.None:
		needs.Forward = nil // another CNI has needs of its own
	}
	if cluster.EmbeddedRegistry {
		needs.Ports = append(needs.Ports, firewall.Port{Number: images.SharingPort, Protocol: firewall.TCP, Use: "images for neighbours", Optional: true})
	}
	return needs
}

func (n *Node) reportFirewall(context.Context) []health.Item {
	if watcher := n.firewall.Load(); watcher != nil {
		return watcher.Items("pod network")
	}
	return nil
}
