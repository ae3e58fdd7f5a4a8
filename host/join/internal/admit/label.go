package admit

import (
	"context"
	"fmt"
	"log/slog"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/routes"
)

// labeller keeps the egress label on joined nodes in the modes that tunnel to
// pods, and off them in the others.
type labeller struct {
	registry *Registry
	live     *config.Live
	log      *slog.Logger
}

// NewLabeller returns the controller of the egress label.
func NewLabeller(r *Registry, live *config.Live, log *slog.Logger) controllers.Out {
	return controllers.Out{Controller: labeller{r, live, log}}
}

func (labeller) Name() string { return "egress-label" }

func (l labeller) Register(r *controllers.Registry) error {
	queue := controllers.NewQueue("set a Node's egress label", l.log)
	addAll := func() {
		nodes, _ := r.NodeLister().List(labels.Everything())
		for _, node := range nodes {
			queue.Add(node.Name)
		}
	}
	l.registry.Records.OnChange(queue.Add)
	l.live.OnChange(func(*config.Config) { addAll() })
	if err := r.Nodes(controllers.Handler[*corev1.Node]{Set: func(node *corev1.Node) { queue.Add(node.Name) }}); err != nil {
		return err
	}
	return r.Lead(func(ctx context.Context) {
		queue.Run(ctx, func(ctx context.Context, name string) error { return l.reconcile(ctx, r, name) })
	})
}

func (l labeller) reconcile(ctx context.Context, r *controllers.Registry, name string) error {
	node, err := r.NodeLister().Get(name)
	if !l.registry.Records.Cached(name).Exists() || apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil {
		return err
	}
	value, has := node.Labels[routes.EgressLabel]
	want := "null"
	if l.live.Current().EgressSelectorMode.TakesPodTraffic() {
		if want = `"true"`; value == "true" {
			return nil
		}
	} else if !has {
		return nil
	}
	patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%s}}}`, routes.EgressLabel, want)
	_, err = r.Client().CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
