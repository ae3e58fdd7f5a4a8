// Package app assembles the server and the agent from the other packages' modules.
// The order of a list of modules has no effect: package startup orders their steps.
package app

import (
	"context"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/app/internal/assembly"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/policy"
)

var common, await = assembly.Common, assembly.Await

// Run starts an application and stops it when ctx ends. Its errors name the cause alone.
func Run(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger, parts fx.Option) error {
	identity, err := remoteIdentity(ctx, cfg, dir, log)
	if err != nil || ctx.Err() != nil {
		return err
	}
	return assembly.Serve(ctx, cfg, dir, log, parts, identity)
}

// announceServer waits for all that a server needs to route.
func announceServer(lc fx.Lifecycle, runner *controllers.Runner, chain *policy.Chain, log *slog.Logger) {
	assembly.Announce(lc, log, "Postern server is ready", runner.Synced(), chain.Loaded())
}
