package sandbox

import (
	"context"
	"log/slog"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/sdk"
)

const (
	maxLogLine     = 1024
	linesPerSecond = 10
	lineBurst      = 100
)

// moduleLog keeps a module from flooding or forging the server's log.
type moduleLog struct {
	log     *slog.Logger
	limiter *rate.Limiter
	dropped atomic.Int64
}

func newModuleLog(log *slog.Logger) *moduleLog {
	return &moduleLog{log: log, limiter: rate.NewLimiter(linesPerSecond, lineBurst)}
}

func (l *moduleLog) write(level sdk.Level, text []byte) {
	ctx := context.Background()
	slogLevel := [...]slog.Level{slog.LevelDebug, slog.LevelInfo, slog.LevelWarn, slog.LevelError}[min(level, sdk.LevelError)]
	if !l.log.Enabled(ctx, slogLevel) {
		return
	}
	if !l.limiter.Allow() {
		l.dropped.Add(1)
		return
	}
	attrs := []slog.Attr{slog.String("text", plaintext.Line(string(text[:min(len(text), 2*maxLogLine)]), maxLogLine))}
	if dropped := l.dropped.Swap(0); dropped > 0 {
		attrs = append(attrs, slog.Int64("dropped", dropped))
	}
	l.log.LogAttrs(ctx, slogLevel, "Policy says", attrs...)
}

// output holds the start of what a module printed during one call.
type output struct{ text []byte }

func (o *output) Write(p []byte) (int, error) {
	const keep = 4 * maxLogLine
	o.text = append(o.text, p[:min(len(p), keep-len(o.text))]...)
	return len(p), nil
}
