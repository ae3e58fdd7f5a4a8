package app

import (
	"context"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/version"
)

// announceServer waits for all that a server needs to route.
func announceServer(lc fx.Lifecycle, runner *controllers.Runner, chain *policy.Chain, log *slog.Logger) {
	lc.Append(announcement(log, "Postern server is ready", runner.Synced(), chain.Loaded()))
}

// announceOnce logs the message once a part is ready, which may be long after the start.
func announceOnce[Part any](message string, ready func(Part) <-chan struct{}) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle, part Part, log *slog.Logger) {
		lc.Append(announcement(log, message, ready(part)))
	})
}

func announcement(log *slog.Logger, message string, conditions ...<-chan struct{}) fx.Hook {
	return background.Hook(func(ctx context.Context) {
		for _, met := range conditions {
			select {
			case <-met:
			case <-ctx.Done():
				return
			}
		}
		log.Info(message, "version", version.String())
	})
}
