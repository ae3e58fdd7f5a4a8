//go:build linux

package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A delayLine carries a host's frames to and from the bridge, as a Link would. It runs in
// the test process, since not every kernel has netem.
type delayLine struct {
	link         atomic.Pointer[Link]
	host, bridge *os.File
	unplug       func()
}

// Delay adds to the round trip between the host and every other, until it is called again or the host reboots.
func (h *Host) Delay(t T, roundTrip time.Duration) {
	t.Helper()
	h.delayLine(t).link.Store(&Link{RoundTrip: roundTrip})
}

func (h *Host) delayLine(t T) *delayLine {
	t.Helper()
	h.mu.Lock()
	line := h.delay
	h.mu.Unlock()
	if line == nil {
		line = &delayLine{}
		line.link.Store(&Link{})
		must(t, "delaying "+h.Name, line.insert(h.lab.Hub, h.port()))
		h.mu.Lock()
		h.delay = line
		h.mu.Unlock()
	}
	return line
}

func (d *delayLine) insert(hub *Host, port string) error {
	near, far := port+"-near", port+"-far"
	d.unplug = func() { _ = hub.InNetwork(func() error { return onLink(near, netlink.LinkDel) }) }
	return hub.InNetwork(func() (err error) {
		veth := netlink.NewVeth(linkAttrs(near))
		veth.PeerName = far
		if err := errors.Join(netlink.LinkAdd(veth), setUp(near), addPort(far), onLink(port, netlink.LinkSetNoMaster)); err != nil {
			return err
		}
		if d.host, err = packetSocket(port); err != nil {
			return err
		}
		if d.bridge, err = packetSocket(near); err != nil {
			return err
		}
		go d.carry(d.host, d.bridge)
		go d.carry(d.bridge, d.host)
		return nil
	})
}

func (d *delayLine) carry(from, to *os.File) {
	type frame struct {
		data []byte
		due  time.Time
	}
	queue := make(chan frame, 1<<14)
	defer close(queue)
	go func() {
		for f := range queue {
			time.Sleep(time.Until(f.due))
			_, _ = to.Write(f.data) // a link may lose a frame
		}
	}()
	buffer := make([]byte, 128<<10)
	var narrow bottleneck
	for {
		n, err := from.Read(buffer)
		if errors.Is(err, os.ErrClosed) {
			return
		}
		if err != nil {
			continue
		}
		link := *d.link.Load()
		if from != d.host {
			link.Uplink = 0
		}
		if left, ok := narrow.pass(&link, n, time.Now()); ok {
			queue <- frame{bytes.Clone(buffer[:n]), left.Add(link.RoundTrip / 2)}
		}
	}
}

func (d *delayLine) close() {
	if d != nil {
		_, _ = d.host.Close(), d.bridge.Close()
		d.unplug()
	}
}

func packetSocket(name string) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	// Room for a burst while the reader waits for a processor. Only root may pass the machine's limit.
	const room = 32 << 20
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, room) != nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, room)
	}
	everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	err = errors.Join(err,
		// This header carries segmentation and checksum offload across, so 64 KiB cost one read and one write.
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
		onLink(name, func(link netlink.Link) error {
			return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: link.Attrs().Index})
		}))
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}
