package controllers

import (
	"context"
	"log/slog"
	"time"

	"k8s.io/client-go/util/workqueue"
)

const reconcileTimeout = 15 * time.Second

// A Queue holds the names of objects that may need work. Names wait in it, once
// each, while nobody runs it, so it also serves work that comes with a term of
// leadership.
type Queue struct {
	what  string
	log   *slog.Logger
	names workqueue.TypedRateLimitingInterface[string]
}

// NewQueue returns a queue whose failures are logged as "Cannot WHAT".
func NewQueue(what string, log *slog.Logger) *Queue {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[string](100*time.Millisecond, 10*time.Second)
	return &Queue{what: what, log: log, names: workqueue.NewTypedRateLimitingQueue(backoff)}
}

// Add asks for name to be reconciled. It never blocks.
func (q *Queue) Add(name string) { q.names.Add(name) }

// Run calls reconcile for one name at a time, and again with back-off after an
// error, until ctx ends.
func (q *Queue) Run(ctx context.Context, reconcile func(ctx context.Context, name string) error) {
	// No object has the empty name, so it only wakes the loop.
	defer context.AfterFunc(ctx, func() { q.Add("") })()
	for ctx.Err() == nil {
		name, _ := q.names.Get()
		if name != "" {
			q.attempt(ctx, name, reconcile)
		}
		q.names.Done(name)
	}
}

func (q *Queue) attempt(ctx context.Context, name string, reconcile func(context.Context, string) error) {
	attempt, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	err := reconcile(attempt, name)
	if err == nil {
		q.names.Forget(name)
		return
	}
	// A first failure is mostly a lost race with another writer.
	if ctx.Err() == nil && q.names.NumRequeues(name) > 2 {
		q.log.Warn("Cannot "+q.what+"; trying again", "name", name, "error", err)
	}
	q.names.AddRateLimited(name)
}
