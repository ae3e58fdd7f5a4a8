// Package agent joins a node to its cluster, keeps its certificates fresh, and holds its tunnels.
package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/postern-project/postern/host/agent/internal/offlineapi"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// Options say where a node joins, and with what.
type Options struct {
	// Seed is the host and port of the first server to ask.
	Seed string
	// Token may be zero for a node that has joined before.
	Token token.Token
	// Server is set for a server's own node.
	Server bool
	// Tokens, unless nil, is asked in the place of Token at each join.
	Tokens TokenSource
}

// A TokenSource knows a token that may change while the node runs.
type TokenSource interface{ Token() token.Token }

func (o Options) token() token.Token {
	if o.Tokens != nil {
		return o.Tokens.Token()
	}
	return o.Token
}

// Node is this machine's membership of a cluster.
type Node struct {
	options Options
	dir     identityDir
	request join.Request
	log     *slog.Logger
	offline offlineapi.Cache // nil without node-autonomy

	identity atomic.Pointer[identity] // nil until the first join
	started  chan struct{}
	failures failures
	poller   atomic.Pointer[poller] // nil before the first Get
	// Each holds at most one pending wake-up for Maintain.
	rejected, serversChanged chan struct{}
	// stepChanged wakes followRotation, and behind has it renew.
	stepChanged chan struct{}
	behind      atomic.Bool
	reloads     chan Reload

	mu      sync.Mutex // guards renewed and request.CAStep, and lets one change of identity happen at a time
	renewed []func()
	// mustRejoin is set while the server has not heard this start's description.
	mustRejoin atomic.Bool
}

// NewNode reads the node's identity if it has one, and makes its keys. It makes no connection.
func NewNode(options Options, dir datadir.Dir, description nodeinfo.Description, log *slog.Logger) (*Node, error) {
	n := &Node{
		options: options, dir: identityDir(dir.Agent()), log: log,
		request: join.Request{Node: description, Server: options.Server, CAStep: new(pki.Step)},
		started: make(chan struct{}), rejected: make(chan struct{}, 1), serversChanged: make(chan struct{}, 1),
		stepChanged: make(chan struct{}, 1), reloads: make(chan Reload),
	}
	id, err := n.dir.load()
	switch {
	case err == nil && id.certificate.Leaf.Subject.CommonName == description.Name && id.fits(options.Token):
		n.identity.Store(id)
		n.request.CAStep = new(id.CAStep)
	case options.Token.Password == "":
		return nil, fmt.Errorf("node %s has not joined yet, and has no token; set token or token-file to the content of server/agent-token in a server's data directory", description.Name)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		log.Warn("The node's certificates cannot be read; joining by token again", "error", err)
	}
	if n.request.Password, err = n.dir.password(); err != nil {
		return nil, err
	}
	// Sent under every backend, so that the cluster can change to WireGuard while it runs.
	if !description.TunnelOnly {
		key, err := wgkey.Ensure(dir.Agent())
		if err != nil {
			return nil, err
		}
		n.request.Node.WireGuardKey = key.Claim(description.Name)
	}
	n.request.Keys, err = n.dir.publicKeys()
	return n, err
}

// Wait returns once the node has credentials, from a server or from its disk.
func (n *Node) Wait(ctx context.Context) error {
	select {
	case <-n.started:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Cluster returns the cluster's settings. Call it after Wait.
func (n *Node) Cluster() join.Cluster { return n.identity.Load().Cluster }

// Files returns the paths of the node's credentials, which exist after Wait.
func (n *Node) Files() Files { return n.dir.files() }

// OnRenew has f called each time the node has new certificates. It must not block.
func (n *Node) OnRenew(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.renewed = append(n.renewed, f)
}

// Get asks any server's supervisor as this node. An answer other than 2xx is a *join.Refusal.
func (n *Node) Get(ctx context.Context, path string) (*http.Response, error) {
	return fromAnyServer(ctx, n, func(address string) (*http.Response, error) {
		return n.pollingClient(address).Do(ctx, http.MethodGet, path, nil)
	})
}

func (n *Node) client(address string) *join.Client {
	id := n.identity.Load()
	return join.NewClient(address, id.ca, id.certificate)
}

func (n *Node) tlsConfig() *tls.Config {
	id := n.identity.Load()
	return join.TLSConfig(id.ca, id.certificate)
}

// fromAnyServer returns the first answer, or a final refusal, or else the first server's error.
func fromAnyServer[T any](ctx context.Context, n *Node, ask func(address string) (T, error)) (answer T, first error) {
	for _, address := range n.supervisors() {
		got, err := ask(address)
		if !errors.Is(ctx.Err(), context.Canceled) {
			n.failures.note(address, err != nil && !join.Final(err))
		}
		if err == nil || join.Final(err) || ctx.Err() != nil {
			return got, err
		}
		if first == nil {
			first = err
		}
	}
	return answer, first
}
