package condition

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/mirror"
)

// writesPerSecond leaves most of the API client's own limit to the other controllers.
const writesPerSecond = 50

type writer struct {
	reports *mirror.Map[report]
	limit   *rate.Limiter
	log     *slog.Logger
}

// NewWriter returns the controller that writes the condition.
func NewWriter(client *clientv3.Client, log *slog.Logger) controllers.Out {
	return controllers.Out{Controller: writer{mirror.New[report](client, prefix, log), rate.NewLimiter(writesPerSecond, writesPerSecond), log}}
}

func (writer) Name() string { return "tunnel-condition" }

func (w writer) Register(r *controllers.Registry) error {
	queue := controllers.NewQueue("write a Node's TunnelConnected condition", w.log)
	if err := r.Nodes(controllers.Handler[*corev1.Node]{Set: func(node *corev1.Node) { queue.Add(node.Name) }}); err != nil {
		return err
	}
	seen := map[string]map[string]state{} // OnChange calls one at a time
	w.reports.OnChange(func(key string) {
		was, now := seen[key], w.reports.Cached(key).Value.Nodes
		for _, nodes := range []map[string]state{was, now} {
			for name := range nodes {
				if was[name] != now[name] {
					queue.Add(name)
				}
			}
		}
		if seen[key] = now; now == nil {
			delete(seen, key)
		}
	})
	return r.Lead(func(ctx context.Context) {
		revision, err := w.reports.Load(ctx)
		if err != nil {
			return
		}
		var following sync.WaitGroup
		defer following.Wait()
		following.Go(func() { w.reports.Follow(ctx, revision) })
		queue.Run(ctx, func(ctx context.Context, name string) error {
			if err := w.write(ctx, r, queue, name); !apierrors.IsNotFound(err) {
				return err
			}
			return nil
		})
	})
}

func (w writer) write(ctx context.Context, r *controllers.Registry, queue *controllers.Queue, name string) error {
	node, err := r.NodeLister().Get(name)
	if err != nil {
		return err
	}
	var have corev1.NodeCondition
	if i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == conditionType }); i >= 0 {
		have = node.Status.Conditions[i]
	}
	now := time.Now()
	if justConnected(now, have) {
		time.AfterFunc(grace, func() { queue.Add(name) })
	}
	want, change := decide(now, name, have, w.reports.Values())
	if !change {
		return nil
	}
	if err := w.limit.Wait(ctx); err != nil {
		return err
	}
	condition, err := json.Marshal(want)
	if err != nil {
		return err
	}
	// The version keeps a cache that is behind from having the same change written twice.
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"status":{"conditions":[%s]}}`, node.ResourceVersion, condition)
	_, err = r.Client().CoreV1().Nodes().Patch(ctx, name, types.StrategicMergePatchType, patch, metav1.PatchOptions{FieldManager: "postern"}, "status")
	return err
}
