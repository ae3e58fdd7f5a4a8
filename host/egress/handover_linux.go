package egress

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// awaitRead returns once the client has read all that was written to it, or at
// the limit. The API server fails a dial if a byte arrives in the same read as
// the 200, which a destination that speaks first would bring about. TLS needs
// no such care, since a read there ends with its record.
func awaitRead(client net.Conn, limit time.Duration) {
	conn, ok := client.(*net.UnixConn)
	if !ok {
		return
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return
	}
	_ = conn.SetWriteDeadline(time.Now().Add(limit))
	// The kernel signals room to write as the peer reads, so this does not poll.
	_ = raw.Write(func(fd uintptr) bool {
		unread, err := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
		// One unit of the buffer's accounting is still held during that signal.
		return err != nil || unread <= 1
	})
	_ = conn.SetWriteDeadline(time.Time{})
}
