package policy

import (
	"context"
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
)

// Module provides *Chain. It loads in the background, so that no policy can
// hold up the datastore or the API server.
var Module = fx.Module("policy", fx.Provide(provide, statusRoute, healthCheck))

func provide(lc fx.Lifecycle, live *config.Live, dir datadir.Dir, log *slog.Logger, metrics prometheus.Registerer) (*Chain, error) {
	chain := New(live, dir.Path("server", "policy-cache"), log)
	startup.Add(lc, startup.Step{Name: "policies", Gives: startup.RouterReady}).Append(background.Hook(chain.Watch))
	return chain, metrics.Register(collector{chain})
}

func statusRoute(chain *Chain) admin.Out {
	return admin.Out{Route: admin.JSON(StatusPath, func(context.Context, struct{}) ([]Status, error) {
		_, err := chain.snapshot()
		return chain.Status(), err
	})}
}

func healthCheck(chain *Chain) health.Out {
	return health.Out{Check: health.Check{Name: "policies", Report: chain.health}}
}
