package app

import (
	"context"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/version"
)

// announceServer waits for all that a server needs to route.
func announceServer(lc fx.Lifecycle, runner *controllers.Runner, chain *policy.Chain, log *slog.Logger) {
	announce(lc, log, "Postern server is ready", runner.Synced(), chain.Loaded())
}

// announceAgent waits for a first tunnel, which may come long after the start.
func announceAgent[Link any](up func(Link) <-chan struct{}) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle, link Link, log *slog.Logger) {
		announce(lc, log, "Postern agent is ready", up(link))
	})
}

func announce(lc fx.Lifecycle, log *slog.Logger, message string, signals ...<-chan struct{}) {
	startup.Add(lc, startup.Step{Name: "ready message", Needs: startup.Reporting}).Append(background.Hook(func(ctx context.Context) {
		if await(ctx, signals...) == nil {
			log.Info(message, "version", version.String())
		}
	}))
}

// await returns once every signal is closed, or when ctx ends.
func await(ctx context.Context, signals ...<-chan struct{}) error {
	for _, signal := range signals {
		select {
		case <-signal:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
