package socket

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxUnsent bounds what waits in the kernel beyond the bytes in flight.
	maxUnsent = 512 << 10
	// On a link with at least this round trip, the usual 4 MiB of send buffer is what limits a stream.
	longLink = 5 * time.Millisecond
	// longLinkBuffer is asked for; the kernel doubles it.
	longLinkBuffer = 8 << 20
)

// sendLimits are the most that an unprivileged process may ask for, and that the kernel would choose by itself.
var sendLimits = sync.OnceValues(func() (askable, automatic int) {
	var least, initial int
	text, _ := os.ReadFile("/proc/sys/net/core/wmem_max")
	_, _ = fmt.Sscan(string(text), &askable)
	text, _ = os.ReadFile("/proc/sys/net/ipv4/tcp_wmem")
	if _, err := fmt.Sscan(string(text), &least, &initial, &automatic); err != nil {
		automatic = 4 << 20
	}
	return askable, automatic
})

func tuneForBulk(fd int) {
	if unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent) != nil {
		return
	}
	if readLink(fd).ShortestRoundTrip < longLink {
		return
	}
	// Setting a size ends the kernel's own tuning, so do it only to get more.
	askable, automatic := sendLimits()
	if 2*longLinkBuffer <= automatic || unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, longLinkBuffer) == nil {
		return
	}
	if 2*askable > automatic {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, longLinkBuffer)
	}
}

func readLink(fd int) Link {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return Link{}
	}
	return Link{time.Duration(info.Rtt) * time.Microsecond, time.Duration(info.Min_rtt) * time.Microsecond, info.Total_retrans}
}
