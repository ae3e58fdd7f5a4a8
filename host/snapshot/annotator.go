package snapshot

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/controllers"
)

// AnnotationLatest holds, on a server's Node, the time of its last local snapshot.
const AnnotationLatest = "etcd.k3s.cattle.io/local-snapshots-timestamp"

// annotator keeps AnnotationLatest up to date. A save never waits for it.
type annotator struct {
	saver *Saver
	queue *controllers.Queue
}

func newAnnotator(s *Saver) *annotator {
	a := &annotator{saver: s, queue: controllers.NewQueue("record the last snapshot on the Node", s.log)}
	s.saved = func() { a.queue.Add(s.settings.Node) }
	return a
}

func (*annotator) Name() string { return "snapshot-annotation" }

func (a *annotator) Register(r *controllers.Registry) error {
	return errors.Join(
		r.Nodes(controllers.Handler[*corev1.Node]{Set: func(node *corev1.Node) {
			if node.Name == a.saver.settings.Node {
				a.queue.Add(node.Name)
			}
		}}),
		r.Go(func(ctx context.Context) {
			a.queue.Run(ctx, func(ctx context.Context, name string) error { return a.annotate(ctx, r, name) })
		}),
	)
}

func (a *annotator) annotate(ctx context.Context, r *controllers.Registry, name string) error {
	newest := a.saver.latest()
	want := newest.Format(time.RFC3339)
	node, err := r.NodeLister().Get(name)
	if err == nil && !newest.IsZero() && node.Annotations[AnnotationLatest] != want {
		patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, AnnotationLatest, want)
		_, err = r.Client().CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	if apierrors.IsNotFound(err) {
		return nil // a server need not be a node
	}
	return err
}
