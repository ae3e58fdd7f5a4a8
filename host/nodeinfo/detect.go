package nodeinfo

import (
	"net"
	"net/netip"
	"slices"
	"strings"
)

// containerLinks are prefixes of interfaces whose addresses mean nothing to another machine.
var containerLinks = []string{"postern", "cni", "flannel", "docker", "br-", "veth", "virbr", "cali", "cilium", "kube-"}

// detectIPs returns the addresses that the machine's default routes leave
// from, IPv4 first; failing that any address of its own; failing that loopback.
func detectIPs() []netip.Addr {
	if ips := defaultRouteIPs(); len(ips) > 0 {
		return ips
	}
	links, _ := net.Interfaces()
	for _, link := range links {
		forContainers := slices.ContainsFunc(containerLinks, func(p string) bool { return strings.HasPrefix(link.Name, p) })
		if forContainers || link.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, _ := link.Addrs()
		for _, addr := range addrs {
			if network, err := netip.ParsePrefix(addr.String()); err == nil && network.Addr().IsGlobalUnicast() {
				return []netip.Addr{network.Addr()}
			}
		}
	}
	return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
}

func usable(raw net.IP) (netip.Addr, bool) {
	ip, ok := netip.AddrFromSlice(raw)
	ip = ip.Unmap()
	return ip, ok && ip.IsGlobalUnicast()
}
