package assembly

import (
	"context"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/version"
)

// announceAgent waits for a first tunnel, which may come long after the start.
func announceAgent[Link any](up func(Link) <-chan struct{}) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle, link Link, log *slog.Logger) {
		Announce(lc, log, "Postern agent is ready", up(link))
	})
}

// Announce logs message once every signal is closed.
func Announce(lc fx.Lifecycle, log *slog.Logger, message string, signals ...<-chan struct{}) {
	startup.Add(lc, startup.Step{Name: "ready message", Needs: startup.Reporting}).Append(background.Hook(func(ctx context.Context) {
		if Await(ctx, signals...) == nil {
			log.Info(message, "version", version.String())
		}
	}))
}

// Await returns once every signal is closed, or when ctx ends.
func Await(ctx context.Context, signals ...<-chan struct{}) error {
	for _, signal := range signals {
		select {
		case <-signal:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
