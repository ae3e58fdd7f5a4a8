// Package failover gives a node one local address for the API, and carries each
// connection from there to a server that works.
package failover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
)

const (
	dialTimeout  = 3 * time.Second
	probeTimeout = 3 * time.Second
)

// Options configure a Balancer.
type Options struct {
	// Servers returns the addresses to use, best first.
	Servers func() []string
	Dial    func(ctx context.Context, address string) (net.Conn, error)
	// Probe fails if the API server at address is not ready. It finds the server
	// that takes connections but cannot serve, and the one that has gone silent.
	Probe      func(ctx context.Context, address string) error
	ProbeEvery time.Duration
	Log        *slog.Logger
}

// Balancer stays with one server for as long as it works.
type Balancer struct {
	Options

	mu      sync.Mutex // guards the rest
	current string
	// left ends when the Balancer leaves the current server, and its connections with it.
	left  context.Context
	leave context.CancelFunc
}

// New returns a Balancer that has chosen no server yet.
func New(options Options) *Balancer { return &Balancer{Options: options} }

// Serve carries the listener's connections until ctx ends, and closes it.
func (b *Balancer) Serve(ctx context.Context, listener net.Listener) {
	var running sync.WaitGroup
	defer running.Wait()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	running.Go(func() { b.watch(ctx) })
	for {
		client, err := retry.Accept(ctx, listener, b.Log)
		if err != nil {
			return
		}
		running.Go(func() { b.carry(ctx, client) })
	}
}

func (b *Balancer) carry(ctx context.Context, client net.Conn) {
	defer client.Close()
	server, left, err := b.connect(ctx)
	if err != nil {
		b.Log.Debug("No API server can be reached", "error", err)
		return
	}
	// Both ends speak TLS, which has no use for a half-closed connection.
	closeBoth := func() { _, _ = client.Close(), server.Close() }
	defer closeBoth()
	defer context.AfterFunc(left, closeBoth)()
	defer context.AfterFunc(ctx, closeBoth)()
	go func() {
		_, _ = io.Copy(server, client)
		closeBoth()
	}()
	_, _ = io.Copy(client, server)
}

func (b *Balancer) connect(ctx context.Context) (net.Conn, context.Context, error) {
	var failures error
	for _, address := range b.candidates() {
		attempt, cancel := context.WithTimeout(ctx, dialTimeout)
		conn, err := b.Dial(attempt, address)
		cancel()
		if err == nil {
			return conn, b.use(address, failures), nil
		}
		failures = errors.Join(failures, err)
	}
	return nil, nil, fmt.Errorf("every server failed: %w", failures)
}

// candidates puts the current server first, even if it is no longer listed: it goes once it fails.
func (b *Balancer) candidates() []string {
	servers := b.Servers()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current == "" {
		return servers
	}
	return slices.Insert(slices.DeleteFunc(slices.Clone(servers), func(s string) bool { return s == b.current }), 0, b.current)
}

func (b *Balancer) use(address string, cause error) context.Context {
	b.mu.Lock()
	defer b.mu.Unlock()
	if address == b.current {
		return b.left
	}
	if b.current != "" {
		b.Log.Info("Moving API connections to another server", "from", b.current, "to", address, "cause", cause)
		b.leave()
	}
	b.current = address
	b.left, b.leave = context.WithCancel(context.Background())
	return b.left
}

// Reconnect closes every connection that is carried now.
func (b *Balancer) Reconnect() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current != "" {
		b.leave()
		b.left, b.leave = context.WithCancel(context.Background())
	}
}

func (b *Balancer) watch(ctx context.Context) {
	for background.Pause(ctx, b.ProbeEvery) {
		servers := b.candidates()
		if len(servers) < 2 || b.probe(ctx, servers[0]) == nil {
			continue
		}
		// One slow answer is no reason to drop every watch.
		cause := b.probe(ctx, servers[0])
		if cause == nil {
			continue
		}
		if i := slices.IndexFunc(servers[1:], func(s string) bool { return b.probe(ctx, s) == nil }); i >= 0 {
			b.use(servers[1+i], cause)
		}
	}
}

func (b *Balancer) probe(ctx context.Context, address string) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	return b.Probe(ctx, address)
}
