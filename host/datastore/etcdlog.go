package datastore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/postern-project/postern/host/logging"
)

// Guard returns a logger for etcd's code, which meets a full disk or a damaged
// file by ending the process through its logger. Here the goroutine is parked
// instead and fail gets the cause, so that the caller can stop in good order
// and explain. The process must then exit soon.
func Guard(log *slog.Logger, fail func(error)) *zap.Logger {
	hook := parkHook(fail)
	return logging.Zap(log.With("component", "etcd")).WithOptions(zap.WithFatalHook(hook), zap.WithPanicHook(hook))
}

// RunGuarded runs code of etcd that cannot be cancelled and meets a full disk with a panic.
func RunGuarded(ctx context.Context, log *slog.Logger, work func(*zap.Logger) error) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	result := make(chan error, 1)
	go func() {
		defer recoverTo(end)
		result <- work(Guard(log, end))
	}()
	select {
	case err := <-result:
		return errors.Join(err, context.Cause(ctx))
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func recoverTo(end context.CancelCauseFunc) {
	if cause := recover(); cause != nil {
		end(fmt.Errorf("%w: %v", errFatal, cause))
	}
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

// misleadingMessages are warnings of etcd that need no action.
var misleadingMessages = []string{
	"simple token is not cryptographically signed",  // its password authentication is off
	"setting up serving from embedded etcd failed.", // said at each clean stop; a real fault ends the instance
}

// filterLog drops misleadingMessages, and the repeats that come many times a second while a peer is down.
func filterLog(core zapcore.Core) zapcore.Core {
	return filterCore{zapcore.NewSamplerWithOptions(core, time.Minute, 3, 0)}
}

type filterCore struct{ zapcore.Core }

func (c filterCore) With(fields []zapcore.Field) zapcore.Core { return filterCore{c.Core.With(fields)} }

func (c filterCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if slices.Contains(misleadingMessages, entry.Message) {
		return checked
	}
	return c.Core.Check(entry, checked)
}
