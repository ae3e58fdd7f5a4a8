package app

import (
	"context"
	"slices"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/attendance"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/controlplane"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/encryption"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/images"
	"github.com/postern-project/postern/host/internal/manifests"
	"github.com/postern-project/postern/host/internal/metricsapi"
	"github.com/postern-project/postern/host/internal/scrub"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/nodesync"
	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/roster"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/snapshot"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

// Server is the managed server.
func Server(cfg *config.Config) fx.Option { return fx.Options(serverModules(cfg)...) }

func serverModules(cfg *config.Config) []fx.Option {
	modules := slices.Concat(common, routing, []fx.Option{
		controlplane.Preflight,
		preflightFirst,
		process.Module,
		bootstrap.Module,
		bootstrap.LiveModule,
		datastore.Module,
		scrub.Module,
		snapshot.Module,

		join.Module,
		roster.Module,
		roster.Enlist,
		policy.Installs,
		nodesync.Module,
		manifests.Module,
		metricsapi.Module,
		podnet.RelayModule,
		images.ServerModule,

		encryption.Module,
		controlplane.Module,
		controlplane.Components,
		fx.Provide(self, func(r *roster.Roster) policy.Servers { return serverNames{r} }),
		fx.Provide(func(r *roster.Roster) (manifests.Servers, metricsapi.Servers) { return serverNames{r}, serverNames{r} }),
		fx.Invoke(awaitSync),
	})
	if cfg.DisableAgent {
		return modules
	}
	return slices.Concat(modules, nodeModules(cfg), []fx.Option{fx.Provide(ownNode)})
}

// routing is what a managed server has in common with an attached one.
var routing = []fx.Option{
	certificates.Keeper,
	supervisor.Module,
	tunnel.Module,
	controllers.Module,
	routes.Module,
	policy.Module,
	egress.Module,
	attendance.Module,
	health.Ready,
	fx.Invoke(announceServer),
}

type serverNames struct{ roster *roster.Roster }

func (s serverNames) Self() string { return s.roster.Self().ID }

func (s serverNames) Live() (names []string) {
	for _, server := range s.roster.Live() {
		names = append(names, server.ID)
	}
	return names
}

func self(cfg *config.Config, node nodeinfo.Description) egress.Self {
	if cfg.DisableAgent {
		return egress.Self{}
	}
	return egress.Self{NodeName: node.Name}
}

// ownNode has a server join itself, as any other node would.
func ownNode(ports controlplane.Ports, identity *bootstrap.Live) agent.Options {
	return agent.Options{
		Seed:   ports.Local(ports.Supervisor).String(),
		Token:  identity.Token(),
		Tokens: identity,
		Server: true,
	}
}

func awaitSync(lc fx.Lifecycle, runner *controllers.Runner) {
	step := startup.Step{Name: "first list", Needs: startup.APIServerReady, Gives: startup.ControllersSynced}
	startup.Add(lc, step).Append(fx.StartHook(func(ctx context.Context) error { return await(ctx, runner.Synced()) }))
}
