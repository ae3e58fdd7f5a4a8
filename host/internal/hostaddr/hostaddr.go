// Package hostaddr finds this machine's own addresses, and says which addresses are one client.
package hostaddr

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// containerLinks are prefixes of interfaces whose addresses mean nothing to another machine.
var containerLinks = []string{"postern", "cni", "flannel", "docker", "br-", "veth", "virbr", "cali", "cilium", "kube-"}

// Default returns the addresses that the machine's default routes leave
// from, IPv4 first; failing that any address of its own; failing that loopback.
func Default() []netip.Addr {
	if ips := defaultRouteIPs(); len(ips) > 0 {
		return ips
	}
	links, _ := net.Interfaces()
	for _, link := range links {
		forContainers := slices.ContainsFunc(containerLinks, func(p string) bool { return strings.HasPrefix(link.Name, p) })
		if forContainers || link.Flags&net.FlagUp == 0 {
			continue
		}
		if ips := linkIPs(link); len(ips) > 0 {
			return ips[:1]
		}
	}
	return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
}

// OfInterface returns one address of each family that the interface has, IPv4 first.
func OfInterface(name string) ([]netip.Addr, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, link := range links {
		ips := linkIPs(link)
		switch {
		case link.Name == name && len(ips) > 0:
			return ips, nil
		case link.Name == name:
			return nil, fmt.Errorf("the interface %s has no address that another machine can reach; give it one first", name)
		case len(ips) > 0:
			names = append(names, link.Name)
		}
	}
	return nil, fmt.Errorf("this machine has no interface %.40q; those with an address are: %s", name, strings.Join(names, ", "))
}

// InterfaceOf returns the name of the interface that has ip, or "".
func InterfaceOf(ip netip.Addr) string {
	links, _ := net.Interfaces()
	for _, link := range links {
		if slices.Contains(allIPs(link), ip) {
			return link.Name
		}
	}
	return ""
}

func allIPs(link net.Interface) []netip.Addr {
	var ips []netip.Addr
	addrs, _ := link.Addrs()
	for _, addr := range addrs {
		if network, err := netip.ParsePrefix(addr.String()); err == nil && network.Addr().IsGlobalUnicast() {
			ips = append(ips, network.Addr())
		}
	}
	return ips
}

func usable(raw net.IP) (netip.Addr, bool) {
	ip, ok := netip.AddrFromSlice(raw)
	ip = ip.Unmap()
	return ip, ok && ip.IsGlobalUnicast()
}

// Source returns the addresses that count as one client with ip, since one IPv6 host may own a whole /64.
func Source(ip netip.Addr) netip.Prefix {
	ip = ip.Unmap()
	source, _ := ip.Prefix(min(ip.BitLen(), 64)) // the length fits the address
	return source
}
