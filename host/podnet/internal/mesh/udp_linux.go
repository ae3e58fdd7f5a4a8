package mesh

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

const (
	socketBuffer = 4 << 20
	// maxDatagram is the most that the kernel takes in one call, to cut up or joined.
	maxDatagram = 1<<16 - 1 - 40 - 8
	readsAtOnce = 8
)

// A socket sends and receives runs of equal packets in one system call each.
// wireguard-go's own needs 128 buffers of 64 KiB for each family, and blocks on a slow uplink.
type socket struct {
	conn *net.UDPConn
	raw  syscall.RawConn
	ipv6 bool // if so, it serves both families

	// read alone uses the rest.
	batches  *ipv6.PacketConn
	messages []ipv6.Message
}

func listen(port int) (*socket, error) {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{Port: port})
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("UDP port %d, which wireguard-native needs, is in use: stop the program or WireGuard link that has it (ss -ulpn shows which), or move that to another port", port)
	}
	if err != nil {
		return nil, err
	}
	s := &socket{conn: conn, ipv6: conn.LocalAddr().(*net.UDPAddr).IP.To4() == nil, batches: ipv6.NewPacketConn(conn)}
	for range readsAtOnce {
		s.messages = append(s.messages, ipv6.Message{Buffers: [][]byte{make([]byte, 1<<16)}, OOB: make([]byte, unix.CmsgSpace(4))})
	}
	if s.raw, err = conn.SyscallConn(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	// All three only make it faster.
	return s, s.raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer)
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer)
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_UDP, unix.UDP_GRO, 1)
	})
}

// read waits for packets, and passes them to each. They are good until the next call.
func (s *socket) read(each func(from netip.AddrPort, packet []byte)) error {
	count, err := s.batches.ReadBatch(s.messages, 0)
	for _, m := range s.messages[:max(count, 0)] {
		size := m.N
		if m.NN >= unix.CmsgLen(4) {
			size = int(binary.NativeEndian.Uint32(m.OOB[unix.CmsgLen(0):])) // UDP_GRO is all that we asked for
		}
		if sender, ok := m.Addr.(*net.UDPAddr); ok && size > 0 {
			from := netip.AddrPortFrom(sender.AddrPort().Addr().Unmap(), uint16(sender.Port))
			for packet := range slices.Chunk(m.Buffers[0][:m.N], size) {
				each(from, packet)
			}
		}
	}
	return err
}

// send drops what the kernel will not take now. It may use the spare capacity of packets.
func (s *socket) send(to netip.AddrPort, packets ...[]byte) {
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if ip := to.Addr().Unmap(); !s.ipv6 && ip.Is4() {
		address = &unix.SockaddrInet4{Addr: ip.As4(), Port: int(to.Port())}
	}
	_ = s.raw.Control(func(fd uintptr) { // fails only once closed
		for len(packets) > 0 {
			run, size, count := packets[0], len(packets[0]), 1
			// The kernel cuts at one size, so only the last of a run may be shorter.
			for ; count < len(packets) && len(run)%size == 0 && len(packets[count]) <= size && len(run)+size <= min(maxDatagram, cap(run)); count++ {
				run = append(run, packets[count]...)
			}
			// It refuses a run on a link without checksum offload, and on a path that needs fragments.
			if count == 1 || !sendRun(int(fd), address, run, size) {
				for _, packet := range packets[:count] {
					_ = unix.Sendto(int(fd), packet, 0, address)
				}
			}
			packets = packets[count:]
		}
	})
}

func sendRun(fd int, to unix.Sockaddr, run []byte, size int) bool {
	control := make([]byte, unix.CmsgSpace(2))
	header := (*unix.Cmsghdr)(unsafe.Pointer(&control[0]))
	header.Level, header.Type = unix.IPPROTO_UDP, unix.UDP_SEGMENT
	header.SetLen(unix.CmsgLen(2))
	binary.NativeEndian.PutUint16(control[unix.CmsgLen(0):], uint16(size))
	err := unix.Sendmsg(fd, run, control, to, 0)
	return err == nil || errors.Is(err, unix.EAGAIN)
}
