package controllers

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/url"
	"reflect"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/postern-project/postern/host/internal/retry"
)

const (
	// retryEvery paces requests to an API server that is down. An informer's own
	// back-off grows to 30 s, all of which would be added to an outage.
	retryEvery = 250 * time.Millisecond
	// startTime is longer than an API server takes to start.
	startTime = 30 * time.Second
)

// A Source lists and watches one kind of object. Every typed client is one.
type Source[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

func newInformer[O, L runtime.Object, T any](log *slog.Logger, client kubernetes.Interface, source Source[L], keep func(O) T) (cache.SharedIndexInformer, error) {
	kind := reflect.TypeFor[O]().Elem()
	log = log.With("kind", kind.Name())
	lw := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			return untilAnswered(ctx, log, func() (L, error) { return source.List(ctx, opts) })
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			return untilAnswered(ctx, log, func() (watch.Interface, error) { return unlessCut(source.Watch(ctx, opts)) })
		},
	}
	example := reflect.New(kind).Interface().(O)
	informer := cache.NewSharedIndexInformer(cache.ToListWatcherWithWatchListSemantics(lw, client), example, 0, cache.Indexers{})
	return informer, informer.SetTransform(func(obj any) (any, error) {
		if full, ok := obj.(O); ok {
			return keep(full), nil
		}
		return obj, nil // an object may pass through twice
	})
}

// unlessCut brings back the error that client-go hides in an empty watch when a
// connection closes unanswered, as it does at a proxy whose API server is down.
func unlessCut(w watch.Interface, err error) (watch.Interface, error) {
	if reflect.TypeOf(w) == reflect.TypeOf(watch.NewEmptyWatch()) {
		return nil, &url.Error{Op: "Watch", Err: io.ErrUnexpectedEOF}
	}
	return w, err
}

// untilAnswered repeats a request while the API server is down or starting.
func untilAnswered[T any](ctx context.Context, log *slog.Logger, request func() (T, error)) (T, error) {
	return retry.Until(ctx, retry.Policy{
		Pause: retryEvery, Log: log, Warning: "Cannot reach the API server to watch it; still trying", Quiet: startTime,
		Final: func(err error) bool { return !errors.As(err, new(*url.Error)) && !apierrors.IsServiceUnavailable(err) },
	}, request)
}

// trimNode drops what no controller reads. Images and managed fields are most
// of a Node's size.
func trimNode(node *corev1.Node) *corev1.Node {
	trimmed := &corev1.Node{
		ObjectMeta: node.ObjectMeta,
		Spec:       node.Spec,
		Status: corev1.NodeStatus{
			Addresses:       node.Status.Addresses,
			Conditions:      node.Status.Conditions,
			DaemonEndpoints: node.Status.DaemonEndpoints,
		},
	}
	trimmed.ManagedFields = nil
	return trimmed
}
