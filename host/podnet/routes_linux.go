package podnet

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// routeProtocol marks our routes (`ip route show proto 80`), so that a later run can tell them from the machine's own.
const routeProtocol = 80

// syncRoutes makes our routes those of paths. They lead through the overlay link, unless its index is zero.
func syncRoutes(paths []path, overlay int) []error {
	have, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: routeProtocol}, netlink.RT_FILTER_PROTOCOL)
	if err != nil {
		return []error{fmt.Errorf("list routes: %w", err)}
	}
	var want []netlink.Route
	for _, p := range paths {
		route := netlink.Route{Dst: toIPNet(p.cidr), Gw: p.node.AsSlice(), Protocol: routeProtocol}
		if overlay != 0 {
			route.Gw, route.LinkIndex, route.Flags = gateway(p.cidr).AsSlice(), overlay, unix.RTNH_F_ONLINK
		}
		want = append(want, route)
	}
	key := func(r *netlink.Route) string { return fmt.Sprint(r.Dst, " via ", r.Gw) }
	return converge(have, want, key, netlink.RouteDel, func(r *netlink.Route) error {
		// Add, not replace: a route that is not ours must stay.
		err := netlink.RouteAdd(r)
		switch {
		case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH):
			return errors.New("that node is not on this node's network, which host-gw needs; set flannel-backend to vxlan")
		case errors.Is(err, unix.EEXIST):
			return errors.New("this machine already has a route there; remove it, or choose another cluster-cidr")
		}
		return err
	})
}

// syncNeighbours tells the overlay link each gateway's hardware address, and which node has it.
func syncNeighbours(paths []path, overlay int) []error {
	want := map[int][]netlink.Neigh{}
	for _, p := range paths {
		next := netlink.Neigh{LinkIndex: overlay, State: netlink.NUD_PERMANENT, HardwareAddr: p.mac}
		far := next
		next.IP = gateway(p.cidr).AsSlice()
		next.Family = unix.AF_INET6
		if p.cidr.Addr().Is4() {
			next.Family = unix.AF_INET
		}
		far.IP, far.Family, far.Flags = p.node.AsSlice(), unix.AF_BRIDGE, netlink.NTF_SELF
		want[next.Family] = append(want[next.Family], next)
		want[far.Family] = append(want[far.Family], far)
	}
	var errs []error
	for _, family := range []int{unix.AF_BRIDGE, unix.AF_INET, unix.AF_INET6} {
		all, err := netlink.NeighList(overlay, family)
		if err != nil {
			errs = append(errs, fmt.Errorf("list the neighbours of %s: %w", VXLANName, err))
			continue
		}
		var have []netlink.Neigh
		for _, n := range all {
			if n.State&netlink.NUD_PERMANENT != 0 {
				have = append(have, n)
			}
		}
		key := func(n *netlink.Neigh) string { return fmt.Sprint(n.IP, " at ", n.HardwareAddr) }
		errs = append(errs, converge(have, want[family], key, netlink.NeighDel, netlink.NeighSet)...)
	}
	return errs
}

// converge removes what is not wanted, then adds what is missing, and leaves the rest alone.
func converge[T any](have, want []T, key func(*T) string, remove, add func(*T) error) []error {
	missing := make(map[string]bool, len(want))
	for i := range want {
		missing[key(&want[i])] = true
	}
	var errs []error
	for i := range have {
		name := key(&have[i])
		if _, wanted := missing[name]; wanted {
			missing[name] = false
		} else if err := remove(&have[i]); err != nil {
			errs = append(errs, fmt.Errorf("remove %s: %w", name, err))
		}
	}
	for i := range want {
		if name := key(&want[i]); missing[name] {
			missing[name] = false
			if err := add(&want[i]); err != nil {
				errs = append(errs, fmt.Errorf("add %s: %w", name, err))
			}
		}
	}
	return errs
}
