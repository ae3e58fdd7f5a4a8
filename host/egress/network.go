package egress

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/socket"
)

// hangUpCheck paces the look at a client that has finished writing, and so can
// leave without any read noticing.
const hangUpCheck = time.Second

var relayBuffers = socket.NewPool(128 << 10)

// A Stream is the far side of a connection, direct or tunnelled.
type Stream interface {
	io.ReadWriteCloser
	CloseWrite() error
	// Splice relays both ways, with half-close, until both are done or one
	// fails. It closes the stream and the client.
	Splice(client net.Conn)
	// Transferred counts the bytes sent to the destination and received from it so far.
	Transferred() (up, down int64)
}

// HostNetwork dials and resolves as this host does.
type HostNetwork struct{}

// Resolve implements Network.
func (HostNetwork) Resolve(ctx context.Context, name string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
}

// Dial implements Network.
func (HostNetwork) Dial(ctx context.Context, address string) (Stream, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return newDirectStream(conn), nil
}

type directStream struct {
	socket.Socket

	up, down atomic.Int64
}

func newDirectStream(conn net.Conn) *directStream { return &directStream{Socket: socket.New(conn)} }

func (s *directStream) Read(p []byte) (int, error) {
	n, err := s.Socket.Read(p)
	s.down.Add(int64(n))
	return n, err
}

func (s *directStream) Write(p []byte) (int, error) {
	n, err := s.Socket.Write(p)
	s.up.Add(int64(n))
	return n, err
}

func (s *directStream) Transferred() (up, down int64) { return s.up.Load(), s.down.Load() }

func (s *directStream) Splice(conn net.Conn) {
	client := socket.New(conn)
	abort := func() {
		s.Reset()
		client.Reset()
	}
	down := make(chan struct{})
	go func() {
		defer close(down)
		if relay(client, s.Socket, &s.down) != nil {
			abort()
		}
	}()
	// A destination that stopped reading may still have an answer on its way,
	// so a failure upward only hastens the end.
	_ = relay(s.Socket, client, &s.up)
	check := time.NewTicker(hangUpCheck)
	defer check.Stop()
	for {
		if client.HungUp() {
			_ = s.Close()
		}
		select {
		case <-down:
			_, _ = s.Close(), client.Close()
			return
		case <-check.C:
		}
	}
}

// relay holds a buffer only while bytes are on their way.
func relay(to, from socket.Socket, count *atomic.Int64) error {
	for {
		buf, err := from.Borrow(relayBuffers)
		if errors.Is(err, io.EOF) {
			return to.CloseWrite()
		}
		if err != nil {
			return err
		}
		n, err := to.Write(buf.Bytes)
		buf.Release()
		count.Add(int64(n))
		if err != nil {
			return err
		}
	}
}
