// Package revoke ends a node's membership when its Node is deleted, or on an operator's command.
package revoke

import (
	"context"
	"log/slog"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/tunnel"
)

// revoker drops a node's record when its Node is deleted. It ties each record
// to a Node's UID, so it also sees a deletion that happened while no server ran.
// It runs on every server, so that revocation never waits for an election.
type revoker struct {
	records *mirror.Map[admit.Record]
	log     *slog.Logger
}

// NewController returns the revoker.
func NewController(r *admit.Registry, log *slog.Logger) controllers.Out {
	return controllers.Out{Controller: revoker{r.Records, log}}
}

func (revoker) Name() string { return "node-revoker" }

func (v revoker) Register(r *controllers.Registry) error {
	queue := controllers.NewQueue("check that a joined node still has its Node", v.log)
	v.records.OnChange(queue.Add)
	add := func(node *corev1.Node) { queue.Add(node.Name) }
	if err := r.Nodes(controllers.Handler[*corev1.Node]{Set: add, Delete: add}); err != nil {
		return err
	}
	return r.Go(func(ctx context.Context) {
		queue.Run(ctx, func(ctx context.Context, name string) error { return v.reconcile(ctx, r, name) })
	})
}

func (v revoker) reconcile(ctx context.Context, r *controllers.Registry, name string) error {
	entry := v.records.Cached(name)
	bound := entry.Value.NodeUID
	cached, err := r.NodeLister().Get(name)
	if seen := err == nil; !entry.Exists() || (seen && cached.UID == bound) || (!seen && bound == "") {
		return nil
	}
	// The cache may be behind the record, so only the API server's own word counts.
	node, err := r.Client().CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	gone := apierrors.IsNotFound(err)
	switch {
	case err != nil && !gone:
		return err
	case bound == "" && !gone:
		entry.Value.NodeUID = node.UID
		return v.records.Swap(ctx, name, entry.Revision, entry.Value)
	case bound == "" || (!gone && node.UID == bound):
		return nil
	}
	if err := v.records.Delete(ctx, name, entry.Revision); err != nil {
		return err
	}
	v.log.Info("Node was deleted; it must join by token again", "node", name)
	return nil
}

// Unrevocable lists the nodes whose certificates are from an older server, and do not all name the node.
type Unrevocable func() []string

// EvictDropped ends a node's sessions when the record that they rest on is dropped or replaced.
func EvictDropped(r *admit.Registry, unrevocable Unrevocable, agents *tunnel.Server) {
	revoked := r.Revoked
	revoked.OnChange(func(name string) {
		if entry := revoked.Cached(name); entry.Exists() && entry.Value.Epoch != r.Records.Cached(name).Value.Epoch {
			agents.Evict(name, "it was revoked")
		}
		for _, other := range unrevocable() {
			agents.Evict(other, "it must renew its certificates")
		}
	})
	ids := map[string]string{} // OnChange calls one at a time
	r.Records.OnChange(func(name string) {
		was, now := ids[name], r.Records.Cached(name).Value.ID
		if ids[name] = now; now == "" {
			delete(ids, name)
		}
		if was != "" && was != now {
			agents.Evict(name, "its Node was deleted")
		}
	})
}
