package dialcheck

import (
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/claimed"
)

// Pod is what the rules need of one of this node's pods. A finished pod has neither list.
type Pod struct {
	metav1.ObjectMeta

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
	interfaces  []netip.Prefix // this machine's addresses, with their subnets
	pods        map[types.UID]*Pod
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
	if r.mode == config.ModeCluster && (onNode || r.inPodNetwork(ip)) {
		return true
	}
	mayBePod := !onNode && ip.IsGlobalUnicast() && !r.isInterface(ip)
	for _, p := range r.pods {
		if mayBePod && slices.Contains(p.ips, ip) || (onNode && slices.Contains(p.hostPorts, dest.Port())) {
			return true
		}
	}
	return false
}

// inPodNetwork leaves out what no pod can have, however wide a network the server or the Node names.
func (r *rules) inPodNetwork(ip netip.Addr) bool {
	return ip.IsGlobalUnicast() && (slices.ContainsFunc(r.clusterCIDRs, func(cidr netip.Prefix) bool { return cidr.Contains(ip) }) ||
		slices.ContainsFunc(r.podCIDRs, func(cidr netip.Prefix) bool {
			return cidr.Contains(ip) && !claimed.Outside(r.clusterCIDRs, cidr) && !claimed.Reserved(cidr)
		}))
}

// isInterface reports whether ip leads to this machine's own ports, though the Node does not list
// it: it is the machine's on a subnet outside the pod network, or the gateway of its pods' bridge.
func (r *rules) isInterface(ip netip.Addr) bool {
	return slices.ContainsFunc(r.interfaces, func(own netip.Prefix) bool {
		return own.Addr() == ip && !own.IsSingleIP() && (!r.inPodNetwork(ip) || own.Masked().Addr().Next() == ip)
	})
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
