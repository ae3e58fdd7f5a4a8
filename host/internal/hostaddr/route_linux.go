package hostaddr

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// defaultRouteIPs returns one address for each family that has a default route.
func defaultRouteIPs() []netip.Addr {
	var ips []netip.Addr
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		routes, _ := netlink.RouteList(nil, family) // without routes the caller looks at interfaces
		slices.SortStableFunc(routes, func(a, b netlink.Route) int { return cmp.Compare(a.Priority, b.Priority) })
		for _, route := range routes {
			if ip, ok := defaultRouteSource(route, family); ok {
				ips = append(ips, ip)
				break
			}
		}
	}
	return ips
}

func defaultRouteSource(route netlink.Route, family int) (netip.Addr, bool) {
	if route.Dst != nil {
		if ones, _ := route.Dst.Mask.Size(); ones != 0 {
			return netip.Addr{}, false
		}
	}
	if ip, ok := usable(route.Src); ok {
		return ip, true
	}
	index := route.LinkIndex
	if len(route.MultiPath) > 0 {
		index = route.MultiPath[0].LinkIndex
	}
	return lastingIP(index, family)
}

// linkIPs returns one address for each family that the interface has.
func linkIPs(link net.Interface) []netip.Addr {
	var ips []netip.Addr
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		if ip, ok := lastingIP(link.Index, family); ok {
			ips = append(ips, ip)
		}
	}
	return ips
}

func lastingIP(index, family int) (netip.Addr, bool) {
	addrs, _ := netlink.AddrList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}, family)
	for _, addr := range addrs {
		// The first flag means secondary for IPv4, and a short-lived privacy address for IPv6.
		if ip, ok := usable(addr.IP); ok && addr.Flags&(unix.IFA_F_TEMPORARY|unix.IFA_F_DEPRECATED) == 0 {
			return ip, true
		}
	}
	return netip.Addr{}, false
}
