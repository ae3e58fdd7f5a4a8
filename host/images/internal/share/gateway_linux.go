package share

import (
	"net"

	"github.com/vishvananda/netlink"
)

// gatewayHardware returns the hardware address of the default gateway, or "". It only reads the kernel's tables.
func gatewayHardware() string {
	for _, outside := range []string{"198.51.100.1", "2001:db8::1"} {
		routes, _ := netlink.RouteGet(net.ParseIP(outside))
		for _, route := range routes {
			neighbours, _ := netlink.NeighList(route.LinkIndex, route.Family)
			for _, neighbour := range neighbours {
				if neighbour.IP.Equal(route.Gw) && len(neighbour.HardwareAddr) > 0 {
					return neighbour.HardwareAddr.String()
				}
			}
		}
	}
	return ""
}
