package tunnel_test

import (
	"errors"
	"io"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/tunnel/tunneltest"
)

const node = "edge"

// oldAgent ends the name of a test whose agent cannot resume.
const oldAgent = "-of-an-old-agent"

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
	limits.OldAgent = limits.OldAgent || strings.HasSuffix(t.Name(), oldAgent)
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

// eachAPI runs test on a Stream itself, and on a socket spliced to one, with both kinds of agent.
func eachAPI(t *testing.T, test func(t *testing.T, open func(*rig, string) (duplex, *tunnel.Stream))) {
	for _, suffix := range []string{"", oldAgent} {
		t.Run("stream"+suffix, func(t *testing.T) {
			t.Parallel()
			test(t, func(r *rig, address string) (duplex, *tunnel.Stream) {
				s := r.dial(t, address)
				return s, s
			})
		})
		t.Run("splice"+suffix, func(t *testing.T) {
			t.Parallel()
			test(t, func(r *rig, address string) (duplex, *tunnel.Stream) { return r.splice(t, address) })
		})
	}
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
	// lifetime, if set, gives the number of bytes after which each new connection is cut.
	lifetime atomic.Pointer[func() int64]

	mu       sync.Mutex
	backends []string
	links    []*relayed
}

type relayed struct {
	front, back *net.TCPConn
	muted       atomic.Bool  // it drops all bytes, and passes on no close
	left        atomic.Int64 // bytes until it is cut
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
		link.left.Store(math.MaxInt64)
		if lifetime := r.lifetime.Load(); lifetime != nil {
			link.left.Store((*lifetime)())
		}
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
			if left := l.left.Add(-int64(n)); left < 0 {
				_, _ = dst.Write(buf[:max(int64(n)+left, 0)])
				l.cut()
				return
			}
			if _, err := dst.Write(buf[:n]); err != nil {
				l.cut()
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

func (r *relay) all() []*relayed {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.links)
}

// fail breaks every connection, silently or not, and lets no new one through until heal is called.
func (r *relay) fail(silently bool) (heal func()) {
	r.setGate(func() bool { return false })
	for _, link := range r.all() {
		if link.muted.Store(silently); !silently {
			link.cut()
		}
	}
	return func() { r.gate.Store(nil) }
}
