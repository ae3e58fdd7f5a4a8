// Package assembly runs a list of modules, and has the lists that the tunnel-only agent shares with package app.
package assembly

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"go.uber.org/dig"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/metrics"
	"github.com/postern-project/postern/host/nodeinfo"
)

// stopTimeout leaves room inside the 30 s that a stop may take.
const stopTimeout = 28 * time.Second

// Common is part of every role.
var Common = []fx.Option{
	nodeinfo.Module,
	config.Module,
	health.Module,
	metrics.Module,
	admin.Module,
	certificates.Module,
}

// Serve starts the parts and stops them when ctx ends. Its errors name the cause alone.
func Serve(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger, parts ...fx.Option) error {
	return Run(ctx, cfg, dir, log, fx.Options(parts...), func(running context.Context) {
		<-running.Done()
		log.Info("Stopping")
	})
}

// Assemble constructs the parts, and returns the names of their steps in the order of the start.
func Assemble(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger, parts ...fx.Option) (*fx.App, []string, error) {
	var plan startup.Plan
	var ordered fx.Lifecycle
	app := fx.New(
		fx.NopLogger,
		fx.Supply(cfg, dir, log),
		fx.Provide(func() context.Context { return ctx }),
		fx.Decorate(func(lc fx.Lifecycle) fx.Lifecycle {
			ordered = lc
			return &plan
		}),
		fx.Options(parts...),
	)
	if err := app.Err(); err != nil {
		return nil, nil, dig.RootCause(err)
	}
	steps, err := plan.Apply(ordered)
	return app, steps, err
}

// Run starts the parts, and stops them when wait returns.
func Run(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger, parts fx.Option, wait func(running context.Context)) error {
	faulted, fault := context.WithCancel(context.Background())
	defer fault()
	app, steps, err := Assemble(ctx, cfg, dir, log, fx.Decorate(func(fx.Shutdowner) fx.Shutdowner { return faults(fault) }), parts)
	if err != nil {
		return unlessAsked(ctx, err)
	}
	log.Debug("Starting", "steps", steps)
	// A fault also ends a start, which might otherwise wait for ever on the part that failed.
	running, end := context.WithCancel(ctx)
	defer end()
	defer context.AfterFunc(faulted, end)()
	// Start undoes a failed start itself, but only with a live context; Stop covers the other case.
	if err = unlessAsked(running, app.Start(running)); err == nil {
		wait(running)
	}
	if faulted.Err() != nil {
		err = errors.New("stopped after a fault; the log above has its cause")
	}
	stopping, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
	defer cancel()
	if stopErr := app.Stop(stopping); stopErr != nil {
		log.Warn("The stop was not clean", "error", stopErr)
	}
	return err
}

// unlessAsked drops the error of a start that a signal cut short.
func unlessAsked(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// faults stands in for fx's own Shutdowner, which can be heard only together with its signal handling.
type faults func()

func (f faults) Shutdown(...fx.ShutdownOption) error {
	f()
	return nil
}
