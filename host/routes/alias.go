package routes

import (
	"crypto/sha256"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/claimed"
	"github.com/postern-project/postern/host/internal/cmdline"
)

// AliasAddressType is the type of the Node address that the API server prefers
// for a kubelet. Only a node that its own IP does not identify has one.
const AliasAddressType corev1.NodeAddressType = claimed.AliasType

// Alias returns an address that means the node of this name to the index, and
// that no packet ever carries. A name would do for logs and exec, but nodes/proxy
// refuses one that the API server's host cannot resolve. Kubelets' certificates
// hold it, so its derivation must never change.
func Alias(node string) netip.Addr {
	ip, sum := claimed.AliasNetwork.Addr().As16(), sha256.Sum256([]byte(node))
	copy(ip[claimed.AliasNetwork.Bits()/8:], sum[:])
	return netip.AddrFrom16(ip)
}

// DefaultAddressTypes is the kubelet-preferred-address-types of an API server that Postern runs.
const DefaultAddressTypes = string(AliasAddressType) + ",InternalIP,ExternalIP,Hostname"

// PreferredAddressType returns the type of address at which the API server dials
// a kubelet, if the Node has one. For an attached cluster it is a guess.
func PreferredAddressType(cfg *config.Config) corev1.NodeAddressType {
	const flag = "kubelet-preferred-address-types"
	ours := map[string]string{flag: DefaultAddressTypes}
	if cfg.Attached() {
		ours[flag] = string(corev1.NodeInternalIP)
	}
	first, _, _ := strings.Cut(cmdline.Merge(ours, cfg.KubeAPIServerArg).Value(flag), ",")
	return corev1.NodeAddressType(first)
}

// NeedsAlias reports whether a connection to the node's first IP might not reach that node.
func (x *Index) NeedsAlias(node string) bool {
	x.mu.RLock()
	defer x.mu.RUnlock()
	n := x.nodes[node]
	if n == nil || !n.IP().IsValid() {
		return false
	}
	// A machine that only took the address of a stale Node needs none. One that has
	// an alias keeps it while the other site is offline.
	return x.checkNodeIP(n, n.IP()) != nil || slices.ContainsFunc(x.nodeIPs[n.IP()], func(other *Node) bool {
		return other != n && (!other.Silent || n.Silent || n.Alias != "") && x.checkNodeIP(other, n.IP()) == nil
	})
}
