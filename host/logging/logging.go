// Package logging builds the one slog logger, and leads the libraries' own loggers into it.
package logging

import (
	"context"
	"io"
	"log/slog"

	"github.com/sirupsen/logrus"
	"k8s.io/klog/v2"
)

// New returns a logger that writes text, or JSON lines if format is "json".
// Both quote whatever is not printable, so outside text cannot forge a line.
func New(w io.Writer, format string, debug bool) *slog.Logger {
	options := &slog.HandlerOptions{Level: slog.LevelInfo}
	if debug {
		options.Level = slog.LevelDebug
	}
	if format == "json" {
		return slog.New(slog.NewJSONHandler(w, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}

// Capture sends the process-wide loggers of the standard library, klog and logrus to log.
func Capture(log *slog.Logger) {
	slog.SetDefault(log)
	klog.SetSlogLogger(slog.New(klogHandler{log.Handler()}).With("component", "client-go"))
	logrus.SetOutput(io.Discard)
	logrus.SetLevel(logrus.InfoLevel)
	logrus.AddHook(logrusHook{log.With("component", "remotedialer")})
}

// klogHandler drops klog's verbose levels, which slog would take for debug.
type klogHandler struct{ slog.Handler }

func (h klogHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelInfo && h.Handler.Enabled(ctx, level)
}

func (h klogHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return klogHandler{h.Handler.WithAttrs(attrs)}
}

// logrusHook logs at debug only: the tunnel reports the same faults itself, with the node's name.
type logrusHook struct{ log *slog.Logger }

func (logrusHook) Levels() []logrus.Level { return logrus.AllLevels }

func (h logrusHook) Fire(entry *logrus.Entry) error {
	h.log.Debug(entry.Message)
	return nil
}
