package controllers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/kubeapi"
)

// Params are the Runner's dependencies.
type Params struct {
	fx.In

	Log         *slog.Logger
	Client      kubernetes.Interface
	Controllers []Controller `group:"controllers"`
	// Elector may be nil if no controller has work for a leader.
	Elector Elector `optional:"true"`
	// OnlyNode is empty on a server.
	OnlyNode OnlyNode `optional:"true"`
}

// A Runner registers controllers and runs their informers and their work.
type Runner struct {
	log     *slog.Logger
	elector Elector
	plan    plan
	synced  chan struct{}
	hook    fx.Hook // starts and stops run
}

// NewRunner registers and seals every controller, so no Runner exists that
// could start an informer ahead of one of them.
func NewRunner(p Params) (*Runner, error) {
	nodes, err := kubeapi.NewInformer(p.Log, p.Client, Where(p.Client.CoreV1().Nodes(), "metadata.name", string(p.OnlyNode)), trimNode)
	if err != nil {
		return nil, err
	}
	r := &Runner{log: p.Log, elector: p.Elector, synced: make(chan struct{})}
	r.hook = background.Hook(r.run)
	r.plan.informers = []cache.SharedIndexInformer{nodes}
	r.plan.handlers = []cache.DoneChecker{nodes.HasSyncedChecker()}
	for _, c := range p.Controllers {
		registry := &Registry{controller: c.Name(), log: p.Log, client: p.Client, nodes: nodes}
		err := c.Register(registry)
		added := registry.seal()
		if err == nil && len(added.leader) > 0 && p.Elector == nil {
			err = errors.New("it has work for a leader, and this server holds no elections")
		}
		if err != nil {
			return nil, fmt.Errorf("register controller %s: %w", c.Name(), err)
		}
		r.plan.informers = append(r.plan.informers, added.informers...)
		r.plan.handlers = append(r.plan.handlers, added.handlers...)
		r.plan.everyone = append(r.plan.everyone, added.everyone...)
		r.plan.leader = append(r.plan.leader, added.leader...)
	}
	return r, nil
}

// Synced is closed once every handler has seen the first list.
func (r *Runner) Synced() <-chan struct{} { return r.synced }

// Start starts the informers and returns without waiting for the API server.
func (r *Runner) Start() { _ = r.hook.OnStart(context.Background()) }

// Stop returns once all informers and work have stopped, or when ctx ends.
func (r *Runner) Stop(ctx context.Context) error { return r.hook.OnStop(ctx) }

func (r *Runner) run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for _, informer := range r.plan.informers {
		running.Go(func() { informer.RunWithContext(ctx) })
	}
	began := time.Now()
	if !cache.WaitFor(ctx, "", r.plan.handlers...) {
		return
	}
	r.log.Info("Controllers have synced", "took", time.Since(began).Round(time.Millisecond))
	close(r.synced)
	if len(r.plan.leader) > 0 {
		running.Go(func() {
			r.elector.Lead(ctx, func(term context.Context) {
				runAll(term, r.plan.leader)
				// Work that finishes early must not give the leadership away.
				<-term.Done()
			})
		})
	}
	runAll(ctx, r.plan.everyone)
}

func runAll(ctx context.Context, work []func(context.Context)) {
	var wg sync.WaitGroup
	for _, w := range work {
		wg.Go(func() { w(ctx) })
	}
	wg.Wait()
}
