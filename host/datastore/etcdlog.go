package datastore

import (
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

// falseAlarms are messages of etcd that would mislead an operator.
var falseAlarms = []string{
	"simple token is not cryptographically signed",  // its password authentication is off
	"setting up serving from embedded etcd failed.", // said at each clean stop; a real fault ends the engine
}

// quieten drops the false alarms, and the repeats that come many times a second while a peer is down.
func quieten(core zapcore.Core) zapcore.Core {
	return quietCore{zapcore.NewSamplerWithOptions(core, time.Minute, 3, 0)}
}

type quietCore struct{ zapcore.Core }

func (c quietCore) With(fields []zapcore.Field) zapcore.Core { return quietCore{c.Core.With(fields)} }

func (c quietCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if slices.Contains(falseAlarms, entry.Message) {
		return checked
	}
	return c.Core.Check(entry, checked)
}
