package tunnel_test

import (
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/tunnel/tunneltest"
)

const node = "edge"

// rig is a server, and an agent that reaches it through a relay.
type rig struct {
	*tunnel.Server
	limits    tunnel.Limits
	address   string
	relay     *relay
	agent     *tunnel.Client
	stopAgent func()
}

func newServer(t testing.TB, id string, limits tunnel.Limits) (s *tunnel.Server, address string, stop func()) {
	s = tunnel.NewServer(tunnel.ServerID(id), tunneltest.Authenticate, slog.New(slog.DiscardHandler))
	s.SetLimits(limits)
	address, stop = tunneltest.Serve(t, s, "127.0.0.1:0")
	return s, address, stop
}

func newRig(t testing.TB, limits tunnel.Limits, edits ...func(*tunnel.ClientOptions)) *rig {
	r := &rig{limits: limits}
	r.Server, r.address, _ = newServer(t, "one", limits)
	r.relay = newRelay(t, r.address)
	r.agent, r.stopAgent = r.addAgent(t, edits...)
	return r
}

func (r *rig) addAgent(t testing.TB, edits ...func(*tunnel.ClientOptions)) (*tunnel.Client, func()) {
	options := tunneltest.Options(node, r.relay.address)
	for _, edit := range edits {
		edit(&options)
	}
	agent := tunnel.NewClient(options)
	agent.SetLimits(r.limits)
	stop := tunneltest.Run(t, agent)
	tunneltest.AwaitSessions(t, agent, 1)
	return agent, stop
}

func (r *rig) dial(t testing.TB, address string) *tunnel.Stream {
	t.Helper()
	s, err := r.Dial(t.Context(), node, tunnel.Target{Address: address})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	return s
}

// splice returns the client's end of a Unix socket that is spliced to a new stream.
func (r *rig) splice(t testing.TB, address string) (*net.UnixConn, *tunnel.Stream) {
	t.Helper()
	dir, err := os.MkdirTemp("", "splice") // t.TempDir can be too long for a socket
	must(t, err)
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", filepath.Join(dir, "s"))
	must(t, err)
	defer listener.Close()
	client, err := net.Dial("unix", listener.Addr().String())
	must(t, err)
	t.Cleanup(func() { client.Close() })
	accepted, err := listener.Accept()
	must(t, err)
	s := r.dial(t, address)
	go tunnel.Splice(accepted, s)
	return client.(*net.UnixConn), s
}

// awaitIdle fails unless both ends let go of every stream.
func (r *rig) awaitIdle(t testing.TB) {
	t.Helper()
	eventually(t, "both ends let go of every stream", func() bool {
		streams, lanes, window := r.Held()
		return streams == 0 && lanes == 0 && window == 0 && r.agent.Streams() == 0
	})
}

type duplex interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// eachAPI runs test on a Stream itself, and on a socket spliced to one.
func eachAPI(t *testing.T, test func(t *testing.T, open func(*rig, string) (duplex, *tunnel.Stream))) {
	t.Run("stream", func(t *testing.T) {
		t.Parallel()
		test(t, func(r *rig, address string) (duplex, *tunnel.Stream) {
			s := r.dial(t, address)
			return s, s
		})
	})
	t.Run("splice", func(t *testing.T) {
		t.Parallel()
		test(t, func(r *rig, address string) (duplex, *tunnel.Stream) { return r.splice(t, address) })
	})
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	poll := time.NewTicker(2 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(40 * time.Second); !holds(); <-poll.C {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// target serves each connection with handle, then closes it.
func target(t testing.TB, handle func(*net.TCPConn)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			c, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				handle(c.(*net.TCPConn))
			}()
		}
	}()
	return listener.Addr().String()
}

// plain hides a socket's fast paths from io.Copy, whose pipes would count as leaked descriptors.
type plain struct{ io.ReadWriter }

func echo(c *net.TCPConn) { _, _ = io.Copy(plain{c}, plain{c}) }

func endless(c *net.TCPConn) { _, _ = io.Copy(c, noise(0)) }

func noise(seed byte) io.Reader { return rand.NewChaCha8([32]byte{seed}) }

func noiseBytes(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = io.ReadFull(noise(seed), data)
	return data
}

func ping(t testing.TB, c io.ReadWriter) {
	t.Helper()
	_, err := c.Write([]byte("ping"))
	must(t, err)
	answer := make([]byte, 4)
	if _, err := io.ReadFull(c, answer); err != nil || string(answer) != "ping" {
		t.Fatalf("echo gave %q, %v", answer, err)
	}
}

// relay is a balancer and a faulty network: it passes connections on to its backends in turn.
type relay struct {
	address string
	// gate, if set, is asked about each new connection and may wait. False closes the connection.
	gate atomic.Pointer[func() bool]

	mu       sync.Mutex
	backends []string
	links    []*relayed
}

type relayed struct {
	front, back *net.TCPConn
	muted       atomic.Bool // it drops all bytes, and passes on no close
}

func newRelay(t testing.TB, backends ...string) *relay {
	r := &relay{backends: backends}
	var turn atomic.Int64
	r.address = target(t, func(front *net.TCPConn) {
		if gate := r.gate.Load(); gate != nil && !(*gate)() {
			return
		}
		r.mu.Lock()
		backend := r.backends[int(turn.Add(1))%len(r.backends)]
		r.mu.Unlock()
		back, err := net.Dial("tcp", backend)
		if err != nil {
			return
		}
		defer back.Close()
		link := &relayed{front: front, back: back.(*net.TCPConn)}
		r.mu.Lock()
		r.links = append(r.links, link)
		r.mu.Unlock()
		var both sync.WaitGroup
		both.Go(func() { link.copy(link.front, link.back) })
		link.copy(link.back, link.front)
		both.Wait()
	})
	return r
}

func (l *relayed) copy(dst, src *net.TCPConn) {
	buf := make([]byte, 32<<10)
	for {
		n, err := src.Read(buf)
		switch {
		case l.muted.Load() && err != nil:
			return
		case l.muted.Load():
		case errors.Is(err, io.EOF):
			_ = dst.CloseWrite()
			return
		case err != nil:
			l.cut()
			return
		default:
			if _, err := dst.Write(buf[:n]); err != nil {
				return
			}
		}
	}
}

func (l *relayed) cut() {
	l.front.Close()
	l.back.Close()
}

func (r *relay) setGate(gate func() bool) { r.gate.Store(&gate) }

// link returns the nth connection: 0 is the session.
func (r *relay) link(n int) *relayed {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.links[n]
}

func (r *relay) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.links)
}
