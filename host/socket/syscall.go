package socket

import "golang.org/x/sys/unix"

// The sockets are non-blocking, so neither call sleeps and neither can be interrupted.

func read(fd uintptr, p []byte) (int, error) { return unix.Read(int(fd), p) }

func write(fd uintptr, p []byte) (int, error) { return unix.Write(int(fd), p) }
