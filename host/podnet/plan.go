// Package podnet connects a node's pods to each other, to the pods of other
// nodes and to the outside. The stock CNI plugins wire each pod to a bridge;
// this package keeps their configuration, the routes and the masquerade.
package podnet

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/postern-project/postern/host/peers"
)

// A Backend is how packets travel between nodes: a value of flannel-backend.
type Backend string

// The backends.
const (
	VXLAN     Backend = "vxlan"
	HostGW    Backend = "host-gw"
	WireGuard Backend = "wireguard-native"
	None      Backend = "none"
)

// The links on a node.
const (
	BridgeName    = "postern0"
	VXLANName     = "postern.vx"
	WireGuardName = "postern.wg"
)

// link names the backend's overlay link, if it has one.
func (b Backend) link() string {
	return map[Backend]string{VXLAN: VXLANName, WireGuard: WireGuardName}[b]
}

// A path is the way to one pod CIDR of another node.
type path struct {
	cidr netip.Prefix
	// node is the peer's address: the next hop for host-gw, the far end for vxlan.
	node netip.Addr
	// mac is the address of the peer's vxlan link.
	mac net.HardwareAddr
}

// plan returns the paths to every other node, and why some have none.
func plan(backend Backend, self peers.Peer, all map[string]peers.Peer) (paths []path, problems []error) {
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if name == self.Name {
			continue
		}
		peer := all[name]
		for _, cidr := range peer.PodCIDRs {
			family := cidr.Addr()
			if backend == VXLAN {
				family = underlay(self) // one link carries both families
			}
			node, ok := sameFamily(reachableAt(self, peer), family)
			switch {
			case !ok:
				problems = append(problems, fmt.Errorf("no route to %s on %s, which has no %s address: add one to its node-ip", cidr, name, familyName(family)))
			case slices.Contains(self.Addresses, node):
				problems = append(problems, fmt.Errorf("no route to %s on %s, which has this node's address %s: for nodes behind different NATs, set flannel-backend to wireguard-native", cidr, name, node))
			default:
				paths = append(paths, path{cidr: cidr, node: node, mac: linkAddress(peer)})
			}
		}
	}
	return paths, problems
}

// reachableAt lists a peer's addresses, best first. Two nodes behind one external address use their own.
func reachableAt(self, peer peers.Peer) []netip.Addr {
	if slices.ContainsFunc(peer.External, func(ip netip.Addr) bool { return slices.Contains(self.External, ip) }) {
		return peer.Addresses
	}
	return slices.Concat(peer.External, peer.Addresses)
}

// underlay is the address that a node's vxlan packets leave from. Nodes must
// agree on the family, so it follows the cluster's first where it can.
func underlay(p peers.Peer) netip.Addr {
	if addr, ok := sameFamily(p.Addresses, p.PodCIDRs[0].Addr()); ok {
		return addr
	}
	return p.Addresses[0]
}

// linkAddress derives from the pod CIDR, so nodes need not publish it, and it outlasts a reboot.
func linkAddress(p peers.Peer) net.HardwareAddr {
	sum := sha256.Sum256([]byte(p.PodCIDRs[0].String()))
	sum[0] = sum[0]&^1 | 2 // unicast, locally administered
	return sum[:6]
}

// gateway is a node's own address in its pod CIDR.
func gateway(cidr netip.Prefix) netip.Addr { return cidr.Addr().Next() }

func sameFamily(addrs []netip.Addr, like netip.Addr) (netip.Addr, bool) {
	for _, addr := range addrs {
		if addr.Is4() == like.Is4() {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

func familyName(addr netip.Addr) string {
	if addr.Is4() {
		return "IPv4"
	}
	return "IPv6"
}
