//go:build !linux

package hostaddr

import (
	"net"
	"net/netip"
)

// Nodes run only on Linux; elsewhere the first interface's address will do.
func defaultRouteIPs() []netip.Addr { return nil }

func linkIPs(link net.Interface) []netip.Addr {
	ips := allIPs(link)
	return ips[:min(1, len(ips))]
}
