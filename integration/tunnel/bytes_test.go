//go:build linux

package tunnel_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// echoUntil sends a piece of noise twenty times a second until done, then
// half-closes. Meanwhile it checks every byte of the echo, up to its end.
func echoUntil(conn *net.UnixConn, seed byte, piece int, done func(sent int64) bool) error {
	defer conn.Close()
	var sending errgroup.Group
	var sent, received int64
	sending.Go(func() error {
		noise := rand.NewChaCha8([32]byte{seed})
		for pace := time.Tick(50 * time.Millisecond); !done(sent); <-pace {
			n, err := io.CopyN(conn, noise, int64(piece))
			if sent += n; err != nil {
				return err
			}
		}
		return conn.CloseWrite()
	})
	noise, got, want := rand.NewChaCha8([32]byte{seed}), make([]byte, piece), make([]byte, piece)
	for {
		n, err := conn.Read(got)
		if errors.Is(err, io.EOF) {
			break
		}
		if _, _ = noise.Read(want[:n]); err != nil || !bytes.Equal(got[:n], want[:n]) {
			return fmt.Errorf("the echo differs after byte %d; error: %w", received, err)
		}
		received += int64(n)
	}
	if err := sending.Wait(); err != nil || received != sent {
		return fmt.Errorf("sent %d bytes and got back %d; error: %w", sent, received, err)
	}
	return nil
}

// Stock remotedialer compares its lists of connections each minute, and closes those being opened just then.
func (c *cluster) longStreams(t *testing.T) {
	e := c.addEdge(t, "distant", func(h *lab.Host) { h.Delay(t, 50*time.Millisecond) })
	end := time.Now().Add(63 * time.Second)
	over := func(int64) bool { return time.Now().After(end) }
	quiet, bulk, idle := open(t, e.Route, traffic.Echo), open(t, e.Route, traffic.Echo), open(t, e.Route, traffic.Echo)

	var all errgroup.Group
	all.Go(func() error { return echoUntil(quiet, 1, 100, over) })
	all.Go(func() error { return echoUntil(bulk, 2, 100<<10, over) })
	// There is always a dial under way.
	for range 3 {
		all.Go(func() (err error) {
			for err == nil && !over(0) {
				err = e.Try()
			}
			return err
		})
	}
	// These half-close at every stage of a move, which takes a few round trips.
	all.Go(func() error {
		for i := int64(0); !over(0); i++ {
			conn, err := e.Open(traffic.Echo)
			if err == nil {
				err = echoUntil(conn, byte(i), 64<<10, func(sent int64) bool { return sent > (2+i%12)*64<<10 })
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	must(t, all.Wait())
	must(t, traffic.Ping(idle, []byte("still here")))
	if lost := e.agent.Log().Lines("Tunnel to server closed"); len(lost) > 0 {
		t.Errorf("the session did not last: %s", lost)
	}
}

func (c *cluster) httpProxy(t *testing.T) {
	proxy := c.Host(t, "proxy")
	var bulky atomic.Int32
	proxy.Serve(t, proxy.Address(3128), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Authorization", r.Header.Get("Proxy-Authorization"))
		if _, password, _ := r.BasicAuth(); password != "letmeout" || r.Method != http.MethodConnect {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		far, err := proxy.DialContext(r.Context(), "tcp", r.Host)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, _ := http.NewResponseController(w).Hijack()
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(far, near)
			_ = far.(*net.TCPConn).CloseWrite()
		}()
		if n, _ := io.Copy(near, far); n > 1<<20 {
			bulky.Add(1)
		}
	}))
	e := c.addEdge(t, "fenced", func(h *lab.Host) {
		h.Partition(t, c.server.Host)
		h.Env = append(h.Env, "HTTPS_PROXY=http://node:letmeout@"+proxy.Address(3128))
	})
	must(t, echoUntil(open(t, e.Route, traffic.Echo), 1, 256<<10, func(sent int64) bool { return sent > 16<<20 }))
	lab.Eventually(t, "the stream's own connection through the proxy to close", func() error {
		if bulky.Load() == 0 {
			return errors.New("none that closed had carried bulk")
		}
		return nil
	})
	if leaks := e.agent.Log().Lines("letmeout"); len(leaks) > 0 {
		t.Errorf("the proxy's password is in the log: %s", leaks)
	}
}
