// Package socket reads and writes a connection in ways that net.Conn cannot:
// without waiting, and without holding a buffer while nothing arrives.
package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Socket adds these abilities to a TCP or Unix connection. Any other kind works
// too, through its own Read and Write. One goroutine may read while one writes.
type Socket struct {
	net.Conn
	raw syscall.RawConn // nil unless Conn is the kernel's socket itself
}

// New wraps conn. A type that merely embeds a socket is not unwrapped: it may buffer or count.
func New(conn net.Conn) Socket {
	s := Socket{Conn: conn}
	switch c := conn.(type) {
	case *net.TCPConn:
		s.raw, _ = c.SyscallConn()
	case *net.UnixConn:
		s.raw, _ = c.SyscallConn()
	}
	return s
}

// Read is the connection's own, by a cheaper system call.
func (s Socket) Read(p []byte) (n int, err error) {
	if s.raw == nil || len(p) == 0 {
		return s.Conn.Read(p)
	}
	if waitErr := s.raw.Read(func(fd uintptr) bool {
		n, err = read(fd, p)
		return !errors.Is(err, unix.EAGAIN)
	}); waitErr != nil {
		return 0, waitErr
	}
	if n > 0 {
		return n, nil
	}
	return 0, readFailure(err)
}

// readFailure is the error for a read that yielded nothing.
func readFailure(err error) error {
	if err == nil {
		return io.EOF
	}
	return os.NewSyscallError("read", err)
}

// Write is the connection's own, by a cheaper system call.
func (s Socket) Write(p []byte) (written int, err error) {
	if s.raw == nil {
		return s.Conn.Write(p)
	}
	if waitErr := s.raw.Write(func(fd uintptr) bool {
		for err = nil; err == nil && written < len(p); {
			var n int
			n, err = write(fd, p[written:])
			written += max(n, 0)
		}
		return !errors.Is(err, unix.EAGAIN)
	}); waitErr != nil {
		return written, waitErr
	}
	return written, os.NewSyscallError("write", err)
}

// Borrow waits for bytes and returns them in a buffer from pool, which the caller releases.
func (s Socket) Borrow(pool *Pool) (*Buffer, error) {
	if s.raw == nil {
		return s.borrowAndWait(pool)
	}
	var buf *Buffer
	var failure error
	err := s.raw.Read(func(fd uintptr) bool {
		buf = pool.Get()
		n, err := read(fd, buf.Bytes)
		if n > 0 {
			buf.Bytes = buf.Bytes[:n]
			return true
		}
		buf.Release()
		buf, failure = nil, err
		return !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case buf != nil:
		return buf, nil
	case err != nil:
		return nil, err
	}
	return nil, readFailure(failure)
}

func (s Socket) borrowAndWait(pool *Pool) (*Buffer, error) {
	buf := pool.Get()
	n, err := io.ReadAtLeast(s.Conn, buf.Bytes, 1)
	if err != nil {
		buf.Release()
		return nil, err
	}
	buf.Bytes = buf.Bytes[:n]
	return buf, nil
}

// TryWrite writes as much of p as the kernel takes at once, which may be nothing.
// It reports no error: the Write of the remainder will.
func (s Socket) TryWrite(p []byte) (n int) {
	if s.raw != nil {
		_ = s.raw.Control(func(fd uintptr) { n, _ = write(fd, p) })
	}
	return max(n, 0)
}

// HungUp reports whether the peer is known to be gone altogether, not just done with writing.
func (s Socket) HungUp() (gone bool) {
	if s.raw == nil {
		return false
	}
	err := s.raw.Control(func(fd uintptr) {
		fds := []unix.PollFd{{Fd: int32(fd)}}
		n, _ := unix.Poll(fds, 0)
		gone = n > 0 && fds[0].Revents&(unix.POLLHUP|unix.POLLERR) != 0
	})
	return gone || err != nil
}

// TuneForBulk lets a TCP connection fill a long link, yet queue little for a
// peer that stalls. It does what the kernel and the process's privileges allow.
func (s Socket) TuneForBulk() {
	if s.raw != nil {
		_ = s.raw.Control(func(fd uintptr) { tuneForBulk(int(fd)) })
	}
}

// Link is what the kernel has measured of a TCP connection.
type Link struct {
	RoundTrip, ShortestRoundTrip time.Duration
	Retransmissions              uint32
}

// Link returns zeros if the kernel does not tell.
func (s Socket) Link() (link Link) {
	if s.raw != nil {
		_ = s.raw.Control(func(fd uintptr) { link = readLink(int(fd)) })
	}
	return link
}

// CloseWrite tells the peer that no more bytes follow.
func (s Socket) CloseWrite() error {
	if c, ok := s.Conn.(interface{ CloseWrite() error }); ok {
		return c.CloseWrite()
	}
	return errors.ErrUnsupported
}

// Reset closes the connection so that a TCP peer sees an error, not a clean end.
func (s Socket) Reset() {
	if c, ok := s.Conn.(*net.TCPConn); ok {
		_ = c.SetLinger(0)
	}
	_ = s.Close()
}

// Pool lends buffers of one size.
type Pool struct{ buffers sync.Pool }

// NewPool returns a pool of buffers of size bytes.
func NewPool(size int) *Pool {
	p := &Pool{}
	p.buffers.New = func() any { return &Buffer{Bytes: make([]byte, size), pool: p} }
	return p
}

// Get returns a buffer at its full length.
func (p *Pool) Get() *Buffer { return p.buffers.Get().(*Buffer) }

// Buffer is a loan from a Pool. Bytes may be shortened, but only at its end.
type Buffer struct {
	Bytes []byte
	pool  *Pool
}

// Release ends the loan.
func (b *Buffer) Release() {
	b.Bytes = b.Bytes[:cap(b.Bytes)]
	b.pool.buffers.Put(b)
}
