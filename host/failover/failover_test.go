package failover

import (
	"bufio"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync/atomic"
	"testing"
	"time"
)

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// greeter says its name on each connection, and holds it open.
func greeter(t *testing.T, name string) net.Listener {
	listener := listen(t)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.WriteString(conn, name+"\n")
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
	return listener
}

func TestConnectionsFollowTheServerThatWorks(t *testing.T) {
	a, b, c := greeter(t, "a"), greeter(t, "b"), greeter(t, "c")
	var sick atomic.Pointer[string]
	local, done := listen(t), make(chan struct{})
	balancer := New(Options{
		Servers: func() []string { return []string{a.Addr().String(), b.Addr().String(), c.Addr().String()} },
		Dial: func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		},
		Probe: func(_ context.Context, address string) error {
			if s := sick.Load(); s != nil && (address == *s || address == a.Addr().String()) {
				return errors.New("not ready")
			}
			return nil
		},
		ProbeEvery: time.Millisecond, Log: slog.New(slog.DiscardHandler),
	})
	go func() {
		defer close(done)
		balancer.Serve(t.Context(), local)
	}()
	t.Cleanup(func() { <-done })
	reach := func(want string) net.Conn {
		t.Helper()
		conn, err := net.Dial("tcp", local.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		if got, err := bufio.NewReader(conn).ReadString('\n'); got != want+"\n" {
			t.Fatalf("reached %q, %v; want %s", got, err, want)
		}
		return conn
	}

	reach("a")
	_ = a.Close()
	watch := reach("b")
	sick.Store(new(b.Addr().String()))
	if _, err := watch.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Fatalf("the connection to the unready server gave %v, want it closed", err)
	}
	reach("c")
}
