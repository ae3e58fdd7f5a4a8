// Package egress carries the API server's connections. It resolves a
// destination into facts, has the policy chain decide, and dials directly or
// through a tunnel. Every way in, and postern explain, shares the one Router.
package egress

import (
	"context"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/internal/stack"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/sdk"
)

const (
	// maxDials bounds the endpoints, addresses and nodes that one connection tries.
	maxDials = 16
	// maxPending bounds the connections that wait for their answer.
	maxPending = 8192
)

// timing holds each wait, so that tests need not sit through them.
type timing struct {
	answer     time.Duration // from the request to its status line
	grace      time.Duration // after that, for a dial to say why it failed
	sync       time.Duration // for the first list
	index      time.Duration // for an object that the index lacks
	agent      time.Duration // for an agent, while the chain has no route
	newService time.Duration // for the owner of an address in the service CIDR
	reask      time.Duration // at least, between two questions to the chain
	stagger    time.Duration // before the next candidate joins a slow one
	fallback   time.Duration // for a tunnel, where a direct dial may replace it
	proxiedDNS time.Duration // for the addresses of a name that a proxy can resolve too
}

// defaultTiming answers within 8 s, inside a webhook's default 10.
var defaultTiming = timing{
	answer:     7 * time.Second,
	grace:      500 * time.Millisecond,
	sync:       5 * time.Second,
	index:      2 * time.Second,
	agent:      5 * time.Second,
	newService: 500 * time.Millisecond,
	reask:      20 * time.Millisecond,
	stagger:    500 * time.Millisecond,
	fallback:   4 * time.Second,
	proxiedDNS: time.Second,
}

// Self says what this server is in the cluster.
type Self struct {
	// NodeName is empty unless this server is a node too.
	NodeName string
}

// Chain decides routes. *policy.Chain is one.
type Chain interface {
	Decide(*sdk.Request) policy.Verdict
	Explain(*sdk.Request) (policy.Verdict, []policy.Step)
}

// Network is the server's own way out.
type Network interface {
	// Dial connects to an IP address and a port.
	Dial(ctx context.Context, address string) (Stream, error)
	Resolve(ctx context.Context, name string) ([]netip.Addr, error)
}

// Options are a Router's parts.
type Options struct {
	Log   *slog.Logger
	Index *routes.Index
	// Synced is closed once Index has seen the whole cluster.
	Synced  <-chan struct{}
	Chain   Chain
	Tunnels Tunnels
	Network Network
	Ledger  *Tracker
	Self    Self
	// Mode returns the mode in force.
	Mode func() sdk.Mode
	// KubeletsByName is set if the API server dials a kubelet by its node's name.
	KubeletsByName bool
	// Relays is nil unless agents may relay for each other.
	Relays Relays
}

// Router makes connections.
type Router struct {
	log     *slog.Logger
	index   *routes.Index
	synced  <-chan struct{}
	chain   Chain
	tunnels Tunnels
	network Network
	tracker *Tracker
	self    Self
	mode    func() sdk.Mode
	byName  bool
	relays  Relays
	timing  timing

	// These are set for an API server that Postern runs.
	byAlias       bool // it prefers a node's alias
	useProxy      bool // it leaves HTTPS_PROXY to the Router
	clusterDomain string

	rechecks     atomic.Uint64 // passes over the open connections so far
	pending      atomic.Int64
	pendingLimit int64
	failureLog   *rate.Limiter
	fallbackLog  *rate.Limiter
}

// NewRouter returns a Router that is ready for use.
func NewRouter(o Options) *Router {
	return &Router{
		log: o.Log, index: o.Index, synced: o.Synced, chain: o.Chain, tunnels: o.Tunnels, network: o.Network,
		tracker: o.Ledger, self: o.Self, mode: o.Mode, byName: o.KubeletsByName, relays: o.Relays,
		timing:       defaultTiming,
		pendingLimit: maxPending,
		failureLog:   rate.NewLimiter(2, 50),
		fallbackLog:  rate.NewLimiter(2, 50),
	}
}

// Dial connects to target, a HOST:PORT, for the cluster selection, on behalf of client, which is a name
// for the logs. It returns within 8 s, and only once the far end has answered.
// Every error is a *Failure. The context bounds the dial, not the connection.
func (r *Router) Dial(ctx context.Context, client, target string) (*Conn, error) {
	conn, failure := r.dial(ctx, sdk.CallerCluster, client, target)
	if failure != nil {
		return nil, failure
	}
	return conn, nil
}

func (r *Router) dial(ctx context.Context, caller sdk.Caller, client, text string) (*Conn, *Failure) {
	record, rechecks := r.tracker.begin(caller, client, text), r.rechecks.Load()
	asked, f := parseTarget(text)
	o := failed(f)
	if f == nil {
		o = r.connect(ctx, query{asked, caller}, nil, false)
	}
	if o.failure != nil {
		r.failed(ctx, record, o.failure)
		return nil, o.failure
	}
	conn := r.tracker.opened(record, query{asked, caller}, o.link)
	if r.rechecks.Load() != rechecks {
		r.recheck(conn) // the former policies may have admitted it
	}
	return conn, nil
}

// connect is the one path of real dials and of explanations.
func (r *Router) connect(ctx context.Context, q query, trace *trace, dry bool) outcome {
	defer r.pending.Add(-1)
	if r.pending.Add(1) > r.pendingLimit && !dry {
		return failed(fail(ReasonOverloaded, HopRequest, "%d connections are waiting for their answer already", r.pendingLimit).
			cure("see postern connections for what they wait on"))
	}
	ctx, cancel := context.WithTimeout(ctx, r.timing.answer)
	defer cancel()
	done := make(chan outcome)
	go func() {
		stack.Grow()
		done <- (&attempt{Router: r, query: q, trace: trace, dry: dry}).run(ctx)
	}()
	select {
	case o := <-done:
		return o
	case <-ctx.Done():
	}
	// A dial ends with ctx and knows best what it waited for. Only the chain cannot be interrupted.
	select {
	case o := <-done:
		return o
	case <-time.After(r.timing.grace):
		go discard(done, 1)
		return failed(interrupted(ctx, nil, HopPolicy, "asking the policies about "+q.asked.String()).
			cure("see postern policy ls, and lower the timeout of a slow module"))
	}
}

func (r *Router) failed(ctx context.Context, record Record, f *Failure) {
	r.tracker.failed(record, f)
	// The tracker and the metrics have each failure, however many the log leaves out.
	if r.debugging(ctx) || r.failureLog.Allow() {
		r.log.Warn("Tunnel server egress proxy failed to connect", "target", record.Target, "reason", f.Reason, "error", f.Error())
	}
}

func (r *Router) debugging(ctx context.Context) bool { return r.log.Enabled(ctx, slog.LevelDebug) }
