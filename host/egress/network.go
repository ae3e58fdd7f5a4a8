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

const (
	// hangUpCheck paces the look at a client, which can leave without any read
	// noticing: after its half-close, or while the destination does not read.
	hangUpCheck = 2 * time.Second
	// lingerChecks is how long what such a client sent may make no progress.
	lingerChecks = 3
)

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
	up, down := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(up)
		// A destination that stopped reading may still have an answer on its way.
		if readErr, _ := relay(s.Socket, client, &s.up); readErr != nil {
			abort()
		}
	}()
	go func() {
		defer close(down)
		if errors.Join(relay(client, s.Socket, &s.down)) != nil {
			abort()
		}
	}()
	check := time.NewTicker(hangUpCheck)
	defer check.Stop()
	for sent, stalled := int64(0), 0; up != nil || down != nil; {
		select {
		case <-up:
			up = nil
		case <-down:
			down = nil
		case <-check.C:
			if stalled++; sent != s.up.Load() {
				sent, stalled = s.up.Load(), 0
			}
		}
		switch {
		case up == nil && client.HungUp():
			_ = s.Close()
		case stalled >= lingerChecks && client.HungUp():
			abort()
		}
	}
	_, _ = s.Close(), client.Close()
}

// relay holds a buffer only while bytes are on their way.
func relay(to, from socket.Socket, count *atomic.Int64) (readErr, writeErr error) {
	for {
		buf, err := from.Borrow(relayBuffers)
		if errors.Is(err, io.EOF) {
			return nil, to.CloseWrite()
		}
		if err != nil {
			return err, nil
		}
		n, err := to.Write(buf.Bytes)
		buf.Release()
		count.Add(int64(n))
		if err != nil {
			return nil, err
		}
	}
}
