package datastore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/postern-project/postern/host/logging"
)

var (
	errRemoved = errors.New("this server was removed from the etcd cluster")
	errFatal   = errors.New("etcd cannot go on")
)

// An engine is one run of etcd inside this process.
type engine struct {
	*embed.Etcd
	// alive ends, with the cause, when etcd stops or meets a fault that it cannot survive.
	alive context.Context
}

// Guard returns a logger for etcd's code, which meets a full disk or a damaged
// file by ending the process through its logger. Here the goroutine is parked
// instead and fail gets the cause, so that the caller can stop in good order
// and explain. The process must then exit soon.
func Guard(log *slog.Logger, fail func(error)) *zap.Logger {
	hook := parkHook(fail)
	return logging.Zap(log.With("component", "etcd")).WithOptions(zap.WithFatalHook(hook), zap.WithPanicHook(hook))
}

type parkHook func(error)

func (fail parkHook) OnWrite(entry *zapcore.CheckedEntry, fields []zapcore.Field) {
	err := fmt.Errorf("%w: %s", errFatal, entry.Message)
	for _, field := range fields {
		if cause, ok := field.Interface.(error); ok {
			err = fmt.Errorf("%w: %w", err, cause)
		}
	}
	fail(err)
	select {}
}

// launch returns once etcd has opened its data, which is before it has a quorum.
func launch(ctx context.Context, ec embed.Config, log *slog.Logger) (*engine, error) {
	alive, end := context.WithCancelCause(context.Background())
	var removed atomic.Bool
	ec.ZapLoggerBuilder = embed.NewZapLoggerBuilder(Guard(log, end).WithOptions(
		// A member that was away when it was removed learns of it from a peer, and tells only its log.
		zap.Hooks(func(entry zapcore.Entry) error {
			if strings.Contains(entry.Message, "data-dir used by this member must be removed") {
				removed.Store(true)
			}
			return nil
		}),
		// etcd repeats itself many times a second while a peer is down.
		zap.WrapCore(func(core zapcore.Core) zapcore.Core { return zapcore.NewSamplerWithOptions(core, time.Minute, 3, 0) }),
	))
	started := make(chan *embed.Etcd, 1)
	go func() {
		defer func() {
			if cause := recover(); cause != nil {
				end(fmt.Errorf("%w: %v", errFatal, cause))
			}
		}()
		etcd, err := embed.StartEtcd(&ec)
		if errors.Is(err, syscall.EADDRINUSE) {
			err = fmt.Errorf("%w; stop what uses that port, or move etcd's with etcd-arg", err)
		} else if errors.Is(err, syscall.EADDRNOTAVAIL) {
			err = fmt.Errorf("%w; set node-ip to an address of this host", err)
		}
		if err != nil {
			end(fmt.Errorf("start etcd: %w", err))
			return
		}
		started <- etcd
		select {
		case <-etcd.Server.StopNotify():
		case err = <-etcd.Err():
		}
		switch {
		case removed.Load():
			end(errRemoved)
		case err != nil:
			end(fmt.Errorf("etcd stopped: %w", err))
		default:
			end(errors.New("etcd stopped"))
		}
	}()
	select {
	case etcd := <-started:
		return &engine{Etcd: etcd, alive: alive}, nil
	case <-alive.Done():
		return nil, context.Cause(alive)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// within returns a context that also ends with the engine.
func (e *engine) within(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(e.alive, func() { cancel(context.Cause(e.alive)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// awaitReady waits until the member is part of a quorum, or until overdue, which it calls now and then, fails.
func (e *engine) awaitReady(ctx context.Context, overdue func() error) error {
	for {
		select {
		case <-e.Server.ReadyNotify():
			return nil
		case <-e.alive.Done():
			return context.Cause(e.alive)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(complainEvery):
			if err := overdue(); err != nil {
				return err
			}
		}
	}
}

// close stops etcd, or gives up when ctx ends. Giving up loses nothing: every
// acknowledged write is in the log.
func (e *engine) close(ctx context.Context) error {
	if err := context.Cause(e.alive); errors.Is(err, errFatal) {
		return err
	}
	closed := make(chan struct{})
	go func() {
		// Close alone would wait for ever on a member that never had a quorum, and for seconds on open watches.
		e.Server.Stop()
		e.Close()
		close(closed)
	}()
	select {
	case <-closed:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("stop etcd: %w", context.Cause(ctx))
	}
}
