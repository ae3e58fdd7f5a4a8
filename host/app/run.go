// Package app assembles the server and the agent from the other packages' modules.
package app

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
	"github.com/postern-project/postern/host/metrics"
	"github.com/postern-project/postern/host/nodeinfo"
)

// stopTimeout leaves room inside the 30 s that a stop may take.
const stopTimeout = 28 * time.Second

// common is the start of every application.
var common = fx.Options(
	nodeinfo.Module,
	config.Module,
	health.Module,
	metrics.Module,
	admin.Module,
	certificates.Module,
)

// Run starts an application and stops it when ctx ends. Its errors name the cause alone.
func Run(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger, parts fx.Option) error {
	faulted, fault := context.WithCancel(context.Background())
	defer fault()
	app := fx.New(
		fx.NopLogger,
		fx.Supply(cfg, dir, log),
		fx.Provide(func() context.Context { return ctx }),
		fx.Decorate(func(fx.Shutdowner) fx.Shutdowner { return faults(fault) }),
		parts,
	)
	if err := app.Err(); err != nil {
		return unlessAsked(ctx, dig.RootCause(err))
	}
	// A fault also ends a start, which might otherwise wait for ever on the part that failed.
	running, end := context.WithCancel(ctx)
	defer end()
	defer context.AfterFunc(faulted, end)()
	// Start undoes a failed start itself, but only with a live context; Stop covers the other case.
	err := unlessAsked(running, app.Start(running))
	if err == nil {
		<-running.Done()
		log.Info("Stopping")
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
