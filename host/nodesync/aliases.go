package nodesync

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/routes"
)

// aliasWriter gives a Node whose IP does not identify it an address that does.
// The API server dials a kubelet at one address, and says nothing else about the node.
type aliasWriter struct {
	joined Joined
	index  *routes.Index
	log    *slog.Logger
	// wanted is false if the API server is set to prefer other addresses.
	wanted bool
	// verifies is false if the API server is set to accept any kubelet's certificate.
	verifies bool
}

func provideAliasWriter(cfg *config.Config, joined *join.Registry, index *routes.Index, log *slog.Logger) controllers.Out {
	const flag = "kubelet-certificate-authority"
	return controllers.Out{Controller: aliasWriter{
		joined: joined, index: index, log: log, wanted: routes.PreferredAddressType(cfg) == routes.AliasAddressType,
		verifies: cmdline.Merge(map[string]string{flag: "ours"}, cfg.KubeAPIServerArg).Value(flag) != "",
	}}
}

func (aliasWriter) Name() string { return "node-aliases" }

func (w aliasWriter) Register(r *controllers.Registry) error {
	if !w.wanted {
		return nil
	}
	queue := controllers.NewQueue("give a Node the address by which the API server tells it from others with its IP", w.log)
	w.joined.OnChange(queue.Add)
	// A kubelet that someone else runs may remove the address at any time.
	if err := r.Nodes(controllers.Handler[*corev1.Node]{Set: func(node *corev1.Node) { queue.Add(node.Name) }}); err != nil {
		return err
	}
	return r.Lead(func(ctx context.Context) {
		var following sync.WaitGroup
		defer following.Wait()
		following.Go(func() { w.followIndex(ctx, queue) })
		queue.Run(ctx, func(ctx context.Context, name string) error {
			node, err := r.NodeLister().Get(name)
			if err == nil {
				if patch := w.patch(node); patch != nil {
					_, err = r.Client().CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: "postern"}, "status")
				}
			}
			if apierrors.IsNotFound(err) {
				return nil
			}
			return err
		})
	})
}

// followIndex queues the nodes for which another's coming or going makes a difference.
func (w aliasWriter) followIndex(ctx context.Context, queue *controllers.Queue) {
	for {
		changed := w.index.NodesChanged()
		for _, n := range w.index.Nodes() {
			if n.Alias != w.alias(n.Name) {
				queue.Add(n.Name)
			}
		}
		background.Pause(ctx, publishEvery)
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// alias returns what the node's address of the alias type should be, or nothing.
func (w aliasWriter) alias(node string) string {
	d, joined := w.joined.Description(node)
	switch {
	case !joined || !w.index.NeedsAlias(node):
		return ""
	case d.TunnelOnly && w.verifies:
		return node // Postern did not issue that kubelet's certificate
	}
	return routes.Alias(node).String()
}

// patch returns nil if the Node is as it should be.
func (w aliasWriter) patch(node *corev1.Node) []byte {
	want := slices.DeleteFunc(slices.Clone(node.Status.Addresses), isAlias)
	if alias := w.alias(node.Name); alias != "" {
		want = append(want, corev1.NodeAddress{Type: routes.AliasAddressType, Address: alias})
	}
	if slices.Equal(want, node.Status.Addresses) {
		return nil
	}
	// The list is replaced whole, so it must not have changed meanwhile.
	patch, _ := json.Marshal(nodePatch{Metadata: metadataPatch{ResourceVersion: node.ResourceVersion}, Status: &statusPatch{want}})
	return patch
}

func isAlias(address corev1.NodeAddress) bool { return address.Type == routes.AliasAddressType }
