package podnet

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/host/peers"
)

// The port and network id are flannel's, so that firewall rules made for k3s carry over.
const (
	vxlanPort = 8472
	vxlanID   = 1
)

const (
	// wireGuardOverhead is what a packet gains over IPv6, the larger of the two.
	wireGuardOverhead = 80
	// maxWireGuardMTU holds even on a LAN with larger frames, since any peer may be across the Internet.
	maxWireGuardMTU = 1500 - wireGuardOverhead
)

// podMTU is the MTU of the link that holds the node's address, less what the backend adds to a packet.
func podMTU(backend Backend, self peers.Peer) (int, error) {
	local := underlay(self)
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return 0, fmt.Errorf("list addresses: %w", err)
	}
	i := slices.IndexFunc(addrs, func(a netlink.Addr) bool { return toAddr(a.IP) == local })
	if i < 0 && backend == WireGuard {
		return maxWireGuardMTU, nil // it sends from whichever address the machine has now
	}
	if i < 0 {
		return 0, fmt.Errorf("this machine no longer has the address %s: restart postern to take up a new one", local)
	}
	link, err := netlink.LinkByIndex(addrs[i].LinkIndex)
	if err != nil {
		return 0, fmt.Errorf("find the link of %s: %w", local, err)
	}
	mtu := link.Attrs().MTU
	if link.Attrs().Flags&net.FlagLoopback != 0 {
		mtu = 1500 // a routed address on lo says nothing about the wire
	}
	switch {
	case backend == WireGuard:
		return max(min(mtu-wireGuardOverhead, maxWireGuardMTU), 1280), nil // IPv6 needs 1280
	case backend != VXLAN:
		return mtu, nil
	case local.Is4():
		return mtu - 50, nil
	}
	return mtu - 70, nil
}

// ensureVXLAN returns the index of the overlay link. It keeps one that is
// already right, so that a restart drops no packet.
func ensureVXLAN(self peers.Peer, mtu int) (int, error) {
	want := &netlink.Vxlan{LinkAttrs: netlink.NewLinkAttrs(), VxlanId: vxlanID, Port: vxlanPort, SrcAddr: underlay(self).AsSlice()}
	want.Name, want.MTU, want.HardwareAddr = VXLANName, mtu, linkAddress(self)
	link, _ := netlink.LinkByName(VXLANName)
	if have, ok := link.(*netlink.Vxlan); !ok || !have.SrcAddr.Equal(want.SrcAddr) || have.MTU != mtu || !bytes.Equal(have.HardwareAddr, want.HardwareAddr) {
		if err := removeLink(VXLANName); err != nil {
			return 0, err
		}
		if err := netlink.LinkAdd(want); err != nil {
			return 0, fmt.Errorf("add link %s: %w; load the vxlan module and remove any other overlay on UDP port %d, or set flannel-backend to host-gw", VXLANName, err, vxlanPort)
		}
		link = want
	}
	if err := raise(link, self); err != nil {
		return 0, fmt.Errorf("%w; does another program use UDP port %d?", err, vxlanPort)
	}
	return link.Attrs().Index, nil
}

// raise gives an overlay link the bridge's addresses, so that what the node
// sends to other nodes' pods is answered through the overlay, and brings it up.
func raise(link netlink.Link, self peers.Peer) error {
	for _, cidr := range self.PodCIDRs {
		own := gateway(cidr)
		addr := &netlink.Addr{IPNet: toIPNet(netip.PrefixFrom(own, own.BitLen())), Flags: unix.IFA_F_NODAD}
		if err := netlink.AddrReplace(link, addr); err != nil {
			return fmt.Errorf("add %s to %s: %w", own, link.Attrs().Name, err)
		}
	}
	// Those of a former pod CIDR may be another node's by now.
	have, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
	for _, addr := range have {
		if ip := toAddr(addr.IP); ip.IsGlobalUnicast() && !slices.ContainsFunc(self.PodCIDRs, func(cidr netip.Prefix) bool { return cidr.Contains(ip) }) {
			_ = netlink.AddrDel(link, &addr) // tried again at the next repair
		}
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("bring up %s: %w", link.Attrs().Name, err)
	}
	return nil
}

func removeLink(name string) error {
	link, err := netlink.LinkByName(name)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil
	}
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil {
		return fmt.Errorf("remove link %s: %w", name, err)
	}
	return nil
}

// bridgeNetworks returns this node's pod CIDRs as its bridge has them.
func bridgeNetworks() (cidrs []netip.Prefix) {
	if bridge, err := netlink.LinkByName(BridgeName); err == nil {
		addrs, _ := netlink.AddrList(bridge, netlink.FAMILY_ALL)
		for _, addr := range addrs {
			if bits, _ := addr.Mask.Size(); addr.IP.IsGlobalUnicast() {
				cidrs = append(cidrs, netip.PrefixFrom(toAddr(addr.IP), bits).Masked())
			}
		}
	}
	return cidrs
}

// removeBridge also removes the links of pods that were not torn down.
func removeBridge() error {
	var errs []error
	if bridge, err := netlink.LinkByName(BridgeName); err == nil {
		links, _ := netlink.LinkList()
		for _, link := range links {
			if link.Attrs().MasterIndex == bridge.Attrs().Index && link.Type() == "veth" {
				errs = append(errs, removeLink(link.Attrs().Name))
			}
		}
	}
	return errors.Join(append(errs, removeLink(BridgeName))...)
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func toIPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
