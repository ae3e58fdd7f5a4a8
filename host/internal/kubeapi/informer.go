package kubeapi

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/url"
	"reflect"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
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

// NewInformer caches what keep returns of each object. client is the one that source
// came from; client-go asks it whether it can list by a watch.
func NewInformer[O, L runtime.Object, T any](log *slog.Logger, client any, source Source[L], keep func(O) T) (cache.SharedIndexInformer, error) {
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

// Events calls set with each new or changed object, and remove with the last known state of one that is
// gone, also when another of the same name took its place between two lists. Either may be nil.
func Events[T metav1.ObjectMetaAccessor](set, remove func(T)) cache.ResourceEventHandler {
	call := func(f func(T), obj any) {
		if tombstone, ok := obj.(cache.DeletedFinalStateUnknown); ok {
			obj = tombstone.Obj
		}
		if typed, ok := obj.(T); ok && f != nil {
			f(typed)
		}
	}
	uid := func(obj any) types.UID { return obj.(T).GetObjectMeta().GetUID() }
	return cache.ResourceEventHandlerFuncs{
		AddFunc: func(obj any) { call(set, obj) },
		UpdateFunc: func(old, obj any) {
			if uid(old) != uid(obj) {
				call(remove, old)
			}
			call(set, obj)
		},
		DeleteFunc: func(obj any) { call(remove, obj) },
	}
}
