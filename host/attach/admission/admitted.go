package admission

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/attach/accounts"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	sweepEvery = 5 * time.Second
	// graceSweeps outlasts an agent's drain, and an index that lags.
	graceSweeps = 3
)

// admission is how a node's newest session was admitted.
type admission struct {
	proof  proof
	holder accounts.Holder // zero unless by account
	allow  []config.AllowRule
	// misses counts the sweeps in a row that found no session, or no holder.
	misses int
}

func (g *Gate) connected(node string) bool {
	_, ok := g.sessions.Agent(node)
	return ok
}

// admit gives a node to a credential that is bound to it rather than to the join token.
// An admission counts without a session, or the token could slip in while an agent reconnects.
func (g *Gate) admit(node string, next admission, record bool) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	old := g.admitted[node]
	switch {
	case old != nil && old.proof != byJoinToken && next.proof == byJoinToken:
		return fmt.Errorf("node %s has an agent that proved it by %s, which the join token cannot displace; stop that one and wait 20 s, or set another node-name", node, old.proof)
	case !record:
		return nil
	case old == nil && next.proof == byJoinToken && len(g.admitted) >= join.MaxNodes:
		return fmt.Errorf("this server is at its limit of %d nodes; %w", join.MaxNodes, tunnel.ErrTryLater)
	case old != nil && old.proof == byJoinToken && next.proof != byJoinToken:
		g.sessions.Evict(node, "another agent has proved the node by "+string(next.proof))
	}
	g.admitted[node] = &next
	return nil
}

// Name implements controllers.Controller.
func (*Gate) Name() string { return "admission" }

// Register implements controllers.Controller.
func (g *Gate) Register(r *controllers.Registry) error {
	return errors.Join(
		r.Nodes(controllers.Handler[*corev1.Node]{Delete: func(node *corev1.Node) { g.sessions.Evict(node.Name, "its Node was deleted") }}),
		r.Go(func(ctx context.Context) {
			for g.synced.Store(true); background.Pause(ctx, sweepEvery); {
				g.sweep()
			}
		}),
	)
}

// sweep forgets the nodes that have left, and ends the sessions whose token has ended with its pod.
func (g *Gate) sweep() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for node, s := range g.admitted {
		connected := g.connected(node)
		if connected && (s.proof != byAccount || !g.gone(s.holder)) {
			s.misses = 0
		} else if s.misses++; s.misses > graceSweeps {
			delete(g.admitted, node)
			if connected {
				g.sessions.Evict(node, "the pod or Node that its token is bound to is gone")
			}
		}
	}
}

// Relays offers the agents on the Nodes that a label selector takes.
func (g *Gate) Relays(selector string) (egress.Relays, error) {
	chosen, err := labels.Parse(selector)
	return func(dest netip.AddrPort) (nodes []string) {
		g.mu.RLock()
		defer g.mu.RUnlock()
		for name, s := range g.admitted {
			if !slices.ContainsFunc(s.allow, func(rule config.AllowRule) bool { return rule.Allows(dest) }) {
				continue
			}
			if node := g.index.Node(name); node != nil && chosen.Matches(node.Labels) {
				nodes = append(nodes, name)
			}
		}
		return nodes
	}, err
}
