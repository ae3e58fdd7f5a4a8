// Package condition keeps the Node condition TunnelConnected. Each server reports its own
// sessions in etcd, and the leader alone writes the Nodes. Routing reads neither.
package condition

import (
	"context"
	"fmt"
	"hash/crc32"
	"log/slog"
	"maps"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/etcdlease"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	prefix = "/postern/tunnels/"
	// A server spreads its Nodes over this many reports, so that one change rewrites few of them.
	shards      = 16
	reportEvery = time.Second
)

// A report is what one server says of some Nodes. It ends with that server's lease.
type report struct {
	Server string           `json:"server"`
	Nodes  map[string]state `json:"nodes"`
}

type reporter struct {
	server  tunnel.ServerID
	agents  *tunnel.Server
	client  *clientv3.Client
	reports *mirror.Map[report]

	nodesChanged chan struct{}
	mu           sync.Mutex // guards nodes
	nodes        map[string]bool
}

// NewReporter returns the controller that reports this server's sessions.
func NewReporter(id tunnel.ServerID, agents *tunnel.Server, client *clientv3.Client, log *slog.Logger) controllers.Out {
	return controllers.Out{Controller: &reporter{
		server: id, agents: agents, client: client, reports: mirror.New[report](client, prefix, log),
		nodesChanged: make(chan struct{}, 1), nodes: map[string]bool{},
	}}
}

func (*reporter) Name() string { return "tunnel-reporter" }

func (p *reporter) Register(r *controllers.Registry) error {
	err := r.Nodes(controllers.Handler[*corev1.Node]{
		Set: func(node *corev1.Node) {
			p.mu.Lock()
			defer p.mu.Unlock()
			if !p.nodes[node.Name] {
				p.nodes[node.Name] = true
				background.Wake(p.nodesChanged)
			}
		},
		Delete: func(node *corev1.Node) {
			p.mu.Lock()
			defer p.mu.Unlock()
			delete(p.nodes, node.Name)
			background.Wake(p.nodesChanged)
		},
	})
	if err != nil {
		return err
	}
	return r.Go(func(ctx context.Context) {
		t := newTracker(time.Now())
		// The datastore's own checks report why a lease cannot be held.
		_ = retry.Do(ctx, retry.Policy{Pause: time.Second}, func() error { return p.report(ctx, t) })
	})
}

// report keeps the reports current for as long as one lease lasts.
func (p *reporter) report(ctx context.Context, t *tracker) error {
	lease, err := etcdlease.Hold(ctx, p.client)
	if err != nil {
		return err
	}
	defer lease.Close()
	var stored [shards]map[string]state
	for ctx := lease.Ctx(); ctx.Err() == nil; {
		sessionsChanged := p.agents.Changed()
		p.mu.Lock()
		t.observe(time.Now(), p.nodes, p.agents)
		p.mu.Unlock()
		settled := len(t.missing) == 0
		for shard, nodes := range split(t.states) {
			if maps.Equal(nodes, stored[shard]) {
				continue
			}
			// A failure keeps the lease: without its reports, this server's nodes might seem cut off.
			err := p.reports.Put(ctx, fmt.Sprint(p.server, "/", shard), report{string(p.server), nodes}, clientv3.WithLease(lease.Lease()))
			if err != nil {
				// It may have been stored all the same, so it must differ from whatever comes next.
				stored[shard], settled = map[string]state{"": ""}, false
				break
			}
			stored[shard] = nodes
		}
		if background.Pause(ctx, reportEvery) && settled {
			select {
			case <-sessionsChanged:
			case <-p.nodesChanged:
			case <-ctx.Done():
			}
		}
	}
	return etcdlease.ErrLost
}

func split(states map[string]state) (parts [shards]map[string]state) {
	for name, s := range states {
		shard := crc32.ChecksumIEEE([]byte(name)) % shards
		if parts[shard] == nil {
			parts[shard] = make(map[string]state, len(states)/shards)
		}
		parts[shard][name] = s
	}
	return parts
}
