package podnet

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// routeProtocol marks our routes (`ip route show proto 113`), so that a later run can tell them from the machine's own.
	routeProtocol = 113
	// formerProtocol is what the first release used. It is Calico's too.
	formerProtocol = 80
)

// newRoute has the metric just above the default. So it can be added beside a route of
// the first release, before that is removed, and that release can add its own again.
func newRoute(to netip.Prefix) netlink.Route {
	route := netlink.Route{Dst: toIPNet(to), Protocol: routeProtocol, Priority: 1}
	if to.Addr().Is6() {
		route.Priority += 1024
	}
	return route
}

// routesFor returns the routes of paths. They lead through the vxlan link, unless its index is zero.
func routesFor(paths []path, overlay int) (routes []netlink.Route) {
	for _, p := range paths {
		route := newRoute(p.cidr)
		route.Gw = p.node.AsSlice()
		if overlay != 0 {
			route.Gw, route.LinkIndex, route.Flags = gateway(p.cidr).AsSlice(), overlay, unix.RTNH_F_ONLINK
		}
		routes = append(routes, route)
	}
	return routes
}

// syncRoutes makes our routes those in want. own are this node's pod CIDRs.
func syncRoutes(want []netlink.Route, own []netip.Prefix) (errs []error) {
	all, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return []error{fmt.Errorf("list routes: %w", err)}
	}
	var have, former []netlink.Route
	foreign := map[string]int{}
	for _, r := range all {
		switch {
		case r.Protocol == routeProtocol:
			have = append(have, r)
		case isFormer(r, own):
			former = append(former, r)
		default:
			foreign[r.Dst.String()] = r.Priority
		}
	}
	for _, r := range want {
		if metric, taken := foreign[r.Dst.String()]; taken && metric <= r.Priority {
			errs = append(errs, fmt.Errorf("this machine already has a route to %s; remove it, or choose another cluster-cidr", r.Dst))
		}
	}
	key := func(r *netlink.Route) string { return fmt.Sprint(r.Dst, " via ", r.Gw) }
	errs = append(errs, converge(have, want, key, netlink.RouteDel, func(r *netlink.Route) error {
		err := netlink.RouteAdd(r)
		if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
			return errors.New("that node is not on this node's network, which host-gw needs; set flannel-backend to vxlan or wireguard-native")
		}
		return err
	})...)
	return append(errs, converge(former, nil, key, netlink.RouteDel, nil)...)
}

// isFormer tells the first release's routes from Calico's: they lead through a gateway, to a network of the size of this node's.
func isFormer(r netlink.Route, own []netip.Prefix) bool {
	if r.Protocol != formerProtocol || r.Dst == nil || r.Gw == nil {
		return false
	}
	bits, length := r.Dst.Mask.Size()
	return slices.ContainsFunc(own, func(cidr netip.Prefix) bool { return cidr.Bits() == bits && cidr.Addr().BitLen() == length })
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
