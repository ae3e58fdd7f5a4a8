package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/tun"
)

const tunPath = "/dev/net/tun"

// openTUN makes a link that outlasts the process. Its routes then do too, so
// that during a restart pods' packets are dropped, and not sent out in the clear.
func openTUN(name string, mtu int) (tun.Device, error) {
	fd, err := unix.Open(tunPath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot open %s, which wireguard-native needs (%w): run modprobe tun, or give this container that device", tunPath, err)
	}
	request, err := unix.NewIfreq(name)
	if err == nil {
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err == nil {
		err = unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
	}
	if err == nil {
		var link netlink.Link
		if link, err = netlink.LinkByName(name); err == nil {
			err = errors.Join(netlink.LinkSetMTU(link, mtu), netlink.LinkSetGSOMaxSegs(link, batchSize))
		}
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("make link %s: %w; stop any other postern on this machine, and remove a link of that name", name, err)
	}
	device, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	return device, err
}

// link is wireguard-go's way to the pods. It starts a peer's session at the first packet for it.
type link struct {
	tun.Device
	mesh *Mesh
	// released holds the packets that have waited for a session.
	released chan []byte
}

func (*link) BatchSize() int { return batchSize }

// addresses returns zero values for what is no IP packet.
func addresses(packet []byte) (source, destination netip.Addr) {
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		return netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
	case len(packet) >= 40 && packet[0]>>4 == 6:
		return netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
	}
	return netip.Addr{}, netip.Addr{}
}

func (l *link) Read(buffers [][]byte, sizes []int, offset int) (int, error) {
	m := l.mesh
	m.outbound.wait()
	select {
	case packet := <-l.released:
		sizes[0] = copy(buffers[0][offset:], packet)
		m.outbound.enter(1)
		return 1, nil
	default:
	}
	count, err := l.Device.Read(buffers, sizes, offset)
	var failure *os.PathError
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return 0, l.File().SetReadDeadline(time.Time{})
	case errors.Is(err, os.ErrClosed), errors.As(err, &failure):
		return 0, err
	case count <= 0 || sizes[0] > m.options.MTU:
		return 0, nil // one odd packet must not close the device
	}
	// The packets of one read are parts of one.
	_, destination := addresses(buffers[0][offset : offset+sizes[0]])
	p, _ := m.directory.Load().byAddress.Lookup(destination)
	if s := p.active(); s != nil && s.open.Load() {
		s.used.Store(true)
		m.outbound.enter(count)
		return count, nil
	}
	// wireguard-go would keep thousands of buffers for each peer that does not answer.
	if p != nil && len(m.events) < cap(m.events)/2 {
		packet := slices.Clone(buffers[0][offset : offset+sizes[0]])
		m.post(func() { m.await(p, packet) })
	}
	return 0, nil
}

// release sends packets after all, unless too many are on their way.
func (l *link) release(packets [][]byte) {
	for _, packet := range packets {
		select {
		case l.released <- packet:
		default:
		}
	}
	_ = l.File().SetReadDeadline(time.Unix(1, 0)) // wakes Read; fails only once closed
}

// Write gets packets of one peer, whose source wireguard-go has checked. It lets them
// reach this node's pods alone, or any node could use this one as a way into its LAN.
func (l *link) Write(buffers [][]byte, offset int) (int, error) {
	m := l.mesh
	defer m.inbound.leave(len(buffers))
	source, _ := addresses(buffers[0][offset:])
	p, _ := m.directory.Load().byAddress.Lookup(source)
	if s := p.active(); s != nil {
		s.used.Store(true)
	}
	buffers = slices.DeleteFunc(buffers, func(buffer []byte) bool {
		_, destination := addresses(buffer[offset:])
		return !contains(m.options.PodCIDRs, destination)
	})
	if len(buffers) == 0 {
		return 0, nil
	}
	return l.Device.Write(buffers, offset)
}

func contains(networks []netip.Prefix, ip netip.Addr) bool {
	return slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(ip) })
}
