package authorizer

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
)

// pod is what the rules need of one of this node's pods. A finished pod has neither list.
type pod struct {
	controllers.Identity

	ips       []netip.Addr // empty with hostNetwork
	hostPorts []uint16
	cached    bool // from Memory, and not yet confirmed by the API server
}

// rules is all that a decision rests on.
type rules struct {
	mode         config.Mode
	clusterCIDRs []netip.Prefix
	allow        []config.AllowRule

	kubeletPort uint16
	nodeIPs     []netip.Addr // internal ones first
	nodeNames   []string
	podCIDRs    []netip.Prefix
	pods        map[types.UID]*pod
}

// isKubelet reports whether dest is the kubelet's port at an address of this node.
func (r *rules) isKubelet(dest netip.AddrPort) bool {
	return dest.Port() == r.kubeletPort && slices.Contains(r.nodeIPs, dest.Addr())
}

// allows decides on everything but the kubelet.
func (r *rules) allows(dest netip.AddrPort) bool {
	if slices.ContainsFunc(r.allow, func(rule config.AllowRule) bool { return rule.Allows(dest) }) {
		return true
	}
	if !r.mode.TakesPodTraffic() {
		return false
	}
	ip := dest.Addr()
	onNode := slices.Contains(r.nodeIPs, ip)
	if r.mode == config.ModeCluster && (onNode || inPodNetwork(r.clusterCIDRs, ip) || inPodNetwork(r.podCIDRs, ip)) {
		return true
	}
	for _, p := range r.pods {
		if slices.Contains(p.ips, ip) || (onNode && slices.Contains(p.hostPorts, dest.Port())) {
			return true
		}
	}
	return false
}

// inPodNetwork leaves out what no pod can have, however wide a network the server names.
func inPodNetwork(cidrs []netip.Prefix, ip netip.Addr) bool {
	return ip.IsGlobalUnicast() && slices.ContainsFunc(cidrs, func(cidr netip.Prefix) bool { return cidr.Contains(ip) })
}

// scope says what the mode admits, for the text of a refusal.
func (r *rules) scope() string {
	switch r.mode {
	case config.ModePod:
		return "its kubelet, its own pods and their declared host ports"
	case config.ModeCluster:
		return "its kubelet, its own pods and addresses, and the cluster CIDR"
	}
	return "its kubelet"
}
