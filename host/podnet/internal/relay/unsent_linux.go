package relay

import (
	"net"

	"golang.org/x/sys/unix"
)

// limitUnsent keeps a backlog in our queue, which is fair, and out of the kernel's, which is not.
func limitUnsent(network net.Conn) {
	if tcp, ok := network.(*net.TCPConn); ok {
		if raw, err := tcp.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, writeSize) })
		}
	}
}
