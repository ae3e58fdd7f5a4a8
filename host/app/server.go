package app

import (
	"context"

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
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/nodesync"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/roster"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/snapshot"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

// Server is the managed server. Its parts start in the order listed, and stop in reverse.
func Server(cfg *config.Config) fx.Option {
	return fx.Options(
		common,
		controlplane.Preflight,
		when(!cfg.DisableAgent && !cfg.DisableKubelet, nodePreflight),
		process.Module,
		certificates.Keeper,
		bootstrap.Module,
		datastore.Module,

		join.Module,
		roster.Module,
		nodesync.Module,
		policy.Module,
		routes.Module,
		tunnel.Module,
		supervisor.Module,
		fx.Provide(self),
		egress.Module,
		attendance.Module,

		controlplane.Module,
		controllers.Module,
		controlplane.Components,
		roster.Enlist,
		awaitSync,
		snapshot.Module,

		when(!cfg.DisableAgent, fx.Provide(ownNode), nodeRole(cfg)),
		health.Ready,
		fx.Invoke(announceServer),
	)
}

func self(cfg *config.Config, node nodeinfo.Description) egress.Self {
	if cfg.DisableAgent {
		return egress.Self{}
	}
	return egress.Self{NodeName: node.Name}
}

// ownNode has a server join itself, as any other node would.
func ownNode(ports controlplane.Ports, authorities *pki.Authorities, secrets token.Secrets) agent.Options {
	return agent.Options{
		Seed:   ports.Local(ports.Supervisor).String(),
		Token:  token.Full(authorities.Server.PEM, token.ServerUser, secrets.Server),
		Server: true,
	}
}

var awaitSync = fx.Module("sync", fx.Invoke(func(lc fx.Lifecycle, runner *controllers.Runner) {
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		select {
		case <-runner.Synced():
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}))
}))

func when(condition bool, parts ...fx.Option) fx.Option {
	if !condition {
		return fx.Options()
	}
	return fx.Options(parts...)
}
