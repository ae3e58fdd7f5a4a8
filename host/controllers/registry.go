package controllers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/postern-project/postern/host/internal/kubeapi"
)

// ErrSealed is the error of a registration that comes too late.
var ErrSealed = errors.New("the registry is sealed: register inside Controller.Register, before the informers start")

// A Registry collects what one controller watches and runs.
type Registry struct {
	controller string
	log        *slog.Logger
	client     kubernetes.Interface
	nodes      cache.SharedIndexInformer

	mu     sync.Mutex // guards the rest, which is read-only once sealed
	sealed bool
	plan   plan
}

// A plan is what the Runner has to start and wait for.
type plan struct {
	informers []cache.SharedIndexInformer
	handlers  []cache.DoneChecker
	everyone  []func(context.Context)
	leader    []func(context.Context)
}

// Client returns the client that the informers use.
func (r *Registry) Client() kubernetes.Interface { return r.client }

// NodeLister reads the shared Node cache, which is full by the time that work
// given to Go or Lead runs. Cached Nodes hold metadata, spec, addresses,
// conditions and the kubelet's port only: write with a patch, never an update.
func (r *Registry) NodeLister() corelisters.NodeLister {
	return corelisters.NewNodeLister(r.nodes.GetIndexer())
}

// Nodes adds a handler to the shared Node informer.
func (r *Registry) Nodes(h Handler[*corev1.Node]) error {
	return r.register("a Node handler", func() error { return r.handle(r.nodes, kubeapi.Events(h.Set, h.Delete)) })
}

// Go runs work on every server once all handlers have seen the first list.
// Work must return when its context ends.
func (r *Registry) Go(work func(context.Context)) error {
	return r.register("work", func() error {
		r.plan.everyone = append(r.plan.everyone, work)
		return nil
	})
}

// Lead is like Go, but runs work on one server at a time, afresh for each term.
func (r *Registry) Lead(work func(context.Context)) error {
	return r.register("leader work", func() error {
		r.plan.leader = append(r.plan.leader, work)
		return nil
	})
}

// Watch gives a controller an informer of its own on source, such as
// r.Client().CoreV1().Pods(""). The cache holds only what keep returns, which
// is either the object itself or a smaller type that embeds Identity.
func Watch[O, L runtime.Object, T metav1.ObjectMetaAccessor](r *Registry, source Source[L], keep func(O) T, h Handler[T]) error {
	var example O
	return r.register(fmt.Sprintf("an informer of %T", example), func() error {
		informer, err := kubeapi.NewInformer(r.log, r.client, source, keep)
		if err != nil {
			return err
		}
		r.plan.informers = append(r.plan.informers, informer)
		return r.handle(informer, kubeapi.Events(h.Set, h.Delete))
	})
}

func (r *Registry) handle(informer cache.SharedIndexInformer, h cache.ResourceEventHandler) error {
	registration, err := informer.AddEventHandler(h)
	if err != nil {
		return err
	}
	// A synced informer may still have the first list queued for its handler.
	r.plan.handlers = append(r.plan.handlers, registration.HasSyncedChecker())
	return nil
}

func (r *Registry) register(what string, add func() error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sealed {
		// Logged too: a stray goroutine is likely to drop the error.
		r.log.Error("Controller registered too late and will not run", "controller", r.controller, "registered", what)
		return fmt.Errorf("controller %s registered %s: %w", r.controller, what, ErrSealed)
	}
	return add()
}

func (r *Registry) seal() plan {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sealed = true
	return r.plan
}
