// Package claimed reads the addresses that Nodes and Pods claim, so that a server's
// index and an agent's own check agree on them.
package claimed

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// AliasType is the type of the Node address that lies in AliasNetwork.
const AliasType corev1.NodeAddressType = "PosternIP"

// AliasNetwork holds the addresses that stand for nodes, and that no packet carries.
var AliasNetwork = netip.MustParsePrefix("fd70:6f73:7465::/48")

var reservedNetworks = []netip.Prefix{
	netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("169.254.0.0/16"),
	netip.MustParsePrefix("::1/128"), netip.MustParsePrefix("fe80::/10"), AliasNetwork,
}

// Reserved reports whether a pod CIDR holds addresses that no pod can have.
func Reserved(cidr netip.Prefix) bool { return slices.ContainsFunc(reservedNetworks, cidr.Overlaps) }

// Outside reports whether the cluster CIDRs are known, and a pod CIDR is part of none.
func Outside(cluster []netip.Prefix, cidr netip.Prefix) bool {
	return len(cluster) > 0 && !slices.ContainsFunc(cluster, func(c netip.Prefix) bool { return c.Bits() <= cidr.Bits() && c.Contains(cidr.Addr()) })
}

// Node is what a Node claims.
type Node struct {
	IPs      []netip.Addr // the internal ones first
	Names    []string     // the object's own first
	PodCIDRs []netip.Prefix
	Alias    string
}

// ByNode returns what a Node claims.
func ByNode(from *corev1.Node) Node {
	n := Node{Names: []string{from.Name}}
	for _, address := range from.Status.Addresses {
		if address.Type == corev1.NodeInternalIP {
			n.IPs = AppendIP(n.IPs, address.Address)
		}
	}
	// The text decides, not the type: a host name may be an IP.
	for _, address := range from.Status.Addresses {
		if address.Type == AliasType {
			n.Alias = cmp.Or(n.Alias, address.Address)
		} else if _, err := netip.ParseAddr(address.Address); err == nil {
			n.IPs = AppendIP(n.IPs, address.Address)
		} else if name := CanonicalName(address.Address); name != "" && !slices.Contains(n.Names, name) {
			n.Names = append(n.Names, name)
		}
	}
	for _, text := range append([]string{from.Spec.PodCIDR}, from.Spec.PodCIDRs...) {
		if cidr, err := netip.ParsePrefix(text); err == nil && !slices.Contains(n.PodCIDRs, cidr.Masked()) {
			n.PodCIDRs = append(n.PodCIDRs, cidr.Masked())
		}
	}
	return n
}

// Finished pods own no address, although their status still shows one.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// PodIPs returns the addresses in a pod's status. With hostNetwork they are its node's.
func PodIPs(pod *corev1.Pod) []netip.Addr {
	ips := AppendIP(nil, pod.Status.PodIP)
	for _, ip := range pod.Status.PodIPs {
		ips = AppendIP(ips, ip.IP)
	}
	return ips
}

// HostPorts returns the TCP ports that a pod declares on its node. One that is open on all of the node's addresses has none.
func HostPorts(pod *corev1.Pod) (ports []netip.AddrPort) {
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			for _, port := range containers[i].Ports {
				number := port.HostPort
				if pod.Spec.HostNetwork {
					number = port.ContainerPort
				}
				if ValidPort(number) && IsTCP(port.Protocol) {
					ports = append(ports, netip.AddrPortFrom(ParseIP(port.HostIP), uint16(number)))
				}
			}
		}
	}
	return ports
}

// ParseIP returns the zero address for text that names no single host.
func ParseIP(text string) netip.Addr {
	ip, err := netip.ParseAddr(text)
	if ip = ip.Unmap().WithZone(""); err != nil || ip.IsUnspecified() {
		return netip.Addr{}
	}
	return ip
}

// AppendIP appends the address in text, unless it is there already or names no single host.
func AppendIP(ips []netip.Addr, text string) []netip.Addr {
	if ip := ParseIP(text); ip.IsValid() && !slices.Contains(ips, ip) {
		return append(ips, ip)
	}
	return ips
}

// CanonicalName returns a host name in lower case, without a final dot.
func CanonicalName(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// ValidPort reports whether port can be dialled.
func ValidPort(port int32) bool { return port > 0 && port <= 0xffff }

// IsTCP takes an empty protocol for TCP, as Kubernetes does.
func IsTCP(p corev1.Protocol) bool { return p == "" || p == corev1.ProtocolTCP }
