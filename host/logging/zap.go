package logging

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Zap returns a zap logger that writes to log. zap's info becomes debug, since etcd narrates every step.
func Zap(log *slog.Logger) *zap.Logger { return zap.New(zapCore{log}) }

type zapCore struct{ log *slog.Logger }

func slogLevel(level zapcore.Level) slog.Level {
	switch {
	case level <= zapcore.InfoLevel:
		return slog.LevelDebug
	case level == zapcore.WarnLevel:
		return slog.LevelWarn
	}
	return slog.LevelError
}

func (c zapCore) Enabled(level zapcore.Level) bool {
	// etcd's debug level prints requests, and so secrets.
	return level > zapcore.DebugLevel && c.log.Enabled(context.Background(), slogLevel(level))
}

func (c zapCore) With(fields []zapcore.Field) zapcore.Core {
	return zapCore{slog.New(c.log.Handler().WithAttrs(attrs(fields)))}
}

func (c zapCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

func (c zapCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	level := slogLevel(entry.Level)
	if entry.Level <= zapcore.ErrorLevel && slices.ContainsFunc(fields, closedListener) {
		level = slog.LevelDebug
	}
	c.log.LogAttrs(context.Background(), level, entry.Message, attrs(fields)...)
	return nil
}

// closedListener recognises the errors that etcd reports at every clean stop.
func closedListener(field zapcore.Field) bool {
	err, _ := field.Interface.(error)
	return errors.Is(err, net.ErrClosed) || errors.Is(err, http.ErrServerClosed)
}

func (zapCore) Sync() error { return nil }

func attrs(fields []zapcore.Field) []slog.Attr {
	encoder := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(encoder)
	}
	var out []slog.Attr
	for _, key := range slices.Sorted(maps.Keys(encoder.Fields)) {
		out = append(out, slog.Any(key, encoder.Fields[key]))
	}
	return out
}
