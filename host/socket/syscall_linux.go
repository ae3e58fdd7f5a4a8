package socket

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// The sockets are non-blocking, so these calls neither sleep nor are interrupted,
// and the scheduler need not hear of them. If it does, each one that takes over
// 20 µs, or ends an idle spell, wakes other threads.

func read(fd uintptr, p []byte) (int, error) { return transfer(unix.SYS_READ, fd, p) }

func write(fd uintptr, p []byte) (int, error) { return transfer(unix.SYS_WRITE, fd, p) }

func transfer(call, fd uintptr, p []byte) (int, error) {
	n, _, errno := unix.RawSyscall(call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
