//go:build !linux

package nodeinfo

import "net/netip"

// Nodes run only on Linux; elsewhere the first interface's address will do.
func defaultRouteIPs() []netip.Addr { return nil }
