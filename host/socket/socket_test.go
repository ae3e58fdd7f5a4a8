package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"
)

func pair(t *testing.T) (near Socket, far *net.UnixConn) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	var conns [2]net.Conn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "pair")
		defer file.Close()
		if conns[i], err = net.FileConn(file); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conns[i].Close() })
	}
	return New(conns[0]), conns[1].(*net.UnixConn)
}

func TestBorrowReadsLikeReadOnBareAndWrappedSockets(t *testing.T) {
	for _, wrap := range []func(Socket) Socket{
		func(s Socket) Socket { return s },
		func(s Socket) Socket { return New(struct{ net.Conn }{s.Conn}) },
	} {
		near, far := pair(t)
		near, pool := wrap(near), NewPool(4)
		_ = near.SetReadDeadline(time.Now().Add(time.Millisecond))
		if _, err := near.Borrow(pool); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("at the deadline: %v", err)
		}
		_ = near.SetReadDeadline(time.Time{})
		_, _ = io.WriteString(far, "abcdef")
		_ = far.CloseWrite()
		for _, want := range []string{"abcd", "ef"} {
			buf, err := near.Borrow(pool)
			if err != nil || string(buf.Bytes) != want {
				t.Fatalf("got %v, %v; want %q", buf, err, want)
			}
			buf.Release()
		}
		if _, err := near.Borrow(pool); !errors.Is(err, io.EOF) {
			t.Errorf("at the end: %v", err)
		}
	}
}

func TestTryWriteStopsWhereTheKernelDoes(t *testing.T) {
	near, far := pair(t)
	var total int64
	for n := 1; n > 0; total += int64(n) {
		n = near.TryWrite(make([]byte, 10_000))
	}
	_ = near.CloseWrite()
	if got, err := io.Copy(io.Discard, far); got != total || total == 0 || err != nil {
		t.Errorf("wrote %d, read %d, %v", total, got, err)
	}
}

func TestHalfCloseIsNoHangUp(t *testing.T) {
	near, far := pair(t)
	if _ = far.CloseWrite(); near.HungUp() {
		t.Error("hung up after a half-close")
	}
	if far.Close(); !near.HungUp() {
		t.Error("not hung up after a close")
	}
}
