// Package tolerate keeps the pods of a node with node-autonomy from being evicted while it is cut off.
package tolerate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/nodeinfo"
)

// Joined knows the nodes that have joined.
type Joined interface {
	Description(name string) (nodeinfo.Description, bool)
	OnChange(func(name string))
}

// Controller edits the tolerations of pods, and labels their Nodes. It does so
// when a pod is placed, since a short toleration could run out before it saw a taint.
type Controller struct {
	Joined Joined
	Log    *slog.Logger
}

// Name implements controllers.Controller.
func (Controller) Name() string { return "node-autonomy" }

func (c Controller) autonomous(node string) bool {
	d, _ := c.Joined.Description(node)
	return d.Autonomous
}

// Register implements controllers.Controller.
func (c Controller) Register(r *controllers.Registry) error {
	queue := controllers.NewQueue("set the tolerations of an autonomous node's pods", c.Log)
	c.Joined.OnChange(queue.Add)
	labelled := func(node *corev1.Node) bool { return node.Labels[autonomyKey] == "true" }
	err := r.Nodes(controllers.Handler[*corev1.Node]{Set: func(node *corev1.Node) {
		if labelled(node) != c.autonomous(node.Name) {
			queue.Add(node.Name)
		}
	}})
	if err != nil {
		return err
	}
	return r.Lead(func(term context.Context) {
		var watching sync.WaitGroup
		defer watching.Wait()
		// A cluster without such nodes is spared a second watch of all pods.
		watchPods := sync.OnceFunc(func() { watching.Go(func() { c.watchPods(term, r.Client(), queue) }) })
		if nodes, _ := r.NodeLister().List(labels.SelectorFromSet(labels.Set{autonomyKey: "true"})); len(nodes) > 0 {
			watchPods()
		}
		queue.Run(term, func(ctx context.Context, name string) error {
			node, err := r.NodeLister().Get(name)
			autonomous := c.autonomous(name)
			if err != nil || !autonomous && !labelled(node) {
				return nil // a cache fails only for a Node that is not there
			}
			watchPods()
			// The label comes last, so it tells that the pods have been seen to.
			if err := editPods(ctx, r.Client(), name, autonomous); err != nil || labelled(node) == autonomous {
				return err
			}
			value := map[bool]string{true: `"true"`, false: "null"}[autonomous]
			_, err = r.Client().CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"labels":{%q:%s}}}`, autonomyKey, value), patchOptions)
			return err
		})
	})
}

var patchOptions = metav1.PatchOptions{FieldManager: "postern"}

// A placed pod is all that the watch keeps.
type placed struct {
	controllers.Identity
	node string
	// due says whether the pod needs a patch, if its node is autonomous.
	due bool
}

func (c Controller) watchPods(ctx context.Context, client kubernetes.Interface, queue *controllers.Queue) {
	check := func(object any) {
		if pod := object.(*placed); pod.due && c.autonomous(pod.node) {
			queue.Add(pod.node)
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client.CoreV1().RESTClient(), "pods", "", fields.Everything()),
		ObjectType:    &corev1.Pod{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: check, UpdateFunc: func(_, object any) { check(object) }},
		Transform: func(object any) (any, error) {
			if pod, ok := object.(*corev1.Pod); ok {
				return &placed{controllers.IdentityOf(&pod.ObjectMeta), pod.Spec.NodeName, patchFor(pod, true) != nil}, nil
			}
			return object, nil // an object may pass through twice
		},
	})
	informer.RunWithContext(ctx)
}

func editPods(ctx context.Context, client kubernetes.Interface, node string, autonomous bool) error {
	pods, err := controllers.Where(client.CoreV1().Pods(""), "spec.nodeName", node).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	var failures []error
	for _, pod := range pods.Items {
		patch := patchFor(&pod, autonomous)
		if patch == nil {
			continue
		}
		body, err := json.Marshal(patch)
		if err == nil {
			_, err = client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, body, patchOptions)
		}
		if err != nil && !apierrors.IsNotFound(err) {
			failures = append(failures, fmt.Errorf("pod %s/%s: %w", pod.Namespace, pod.Name, err))
		}
	}
	return errors.Join(failures...)
}
