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
var Module = fx.Module("policy", fx.Provide(newStep, provide, routes, healthCheck))

// Installs adds the modules that are installed in the datastore, and provides [Peers]. It needs [Servers].
var Installs = fx.Module("policy-installs",
	fx.Provide(newCluster, installRoutes, func(c *cluster) Peers { return c }),
	fx.Invoke(followInstalls),
)

// step is the one start-up step of both modules.
type step fx.Lifecycle

func newStep(lc fx.Lifecycle) step {
	return startup.Add(lc, startup.Step{Name: "policies", Needs: startup.DatastoreUp, Gives: startup.RouterReady})
}

func provide(lc step, live *config.Live, dir datadir.Dir, log *slog.Logger, metrics prometheus.Registerer) (*Chain, error) {
	chain := New(live, dir.Path("server", "policy-cache"), log)
	chain.loader.sources.dir = sourcesDir(dir)
	lc.Append(background.Hook(chain.Watch))
	return chain, metrics.Register(collector{chain})
}

type chainAndPeers struct {
	fx.In

	Chain *Chain
	Peers Peers `optional:"true"`
}

func routes(p chainAndPeers) admin.Outs {
	return admin.Outs{Routes: []admin.Route{
		admin.JSON(StatusPath, func(context.Context, struct{}) ([]Status, error) {
			_, err := p.Chain.snapshot()
			return p.Chain.withDifferences(p.Chain.Status(), p.Peers), err
		}),
		admin.JSON(RecentPath, p.Chain.recentRequests),
	}}
}

func healthCheck(p chainAndPeers) health.Out {
	return health.Out{Check: health.Check{Name: "policies", Report: func(ctx context.Context) []health.Item {
		return append(p.Chain.health(ctx), p.Chain.differenceItems(p.Peers)...)
	}}}
}

func followInstalls(lc step, c *cluster) {
	c.store.Histories.Attach(lc)
	c.reports.Attach(lc)
	lc.Append(background.Hook(c.follow))
	lc.Append(background.Hook(c.publish))
	// A stop must not wait for a module to compile.
	lc.Append(fx.StopHook(c.chain.cancel))
}

func installRoutes(c *cluster) admin.Outs {
	return admin.Outs{Routes: []admin.Route{
		admin.LargeJSON(InstallPath, maxInstallRequest, c.install),
		admin.JSON(RollbackPath, c.rollback),
		admin.JSON(RemovePath, c.remove),
		admin.JSON(HistoryPath, c.history),
		admin.JSON(installedPath, c.installedModules),
	}}
}
