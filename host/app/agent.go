package app

import (
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/node"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/token"
)

// Agent is a node of a managed cluster. Its parts start in the order listed, and stop in reverse.
func Agent(cfg *config.Config) fx.Option {
	return fx.Options(
		common,
		when(!cfg.DisableKubelet, nodePreflight),
		process.Module,
		fx.Provide(configuredServer),
		nodeRole(cfg),
		health.Ready,
		announceOnce("Postern agent is ready", (*agent.Link).Up),
	)
}

// nodePreflight lists what the machine lacks before anything is written or started.
var nodePreflight = fx.Module("node-preflight", fx.Invoke(func(*node.Machine) {}))

// nodeRole is what an agent has in common with a server that is a node.
func nodeRole(cfg *config.Config) fx.Option {
	return fx.Options(
		agent.Module,
		when(!cfg.DisableKubelet, node.Module),
	)
}

func configuredServer(cfg *config.Config) (options agent.Options, err error) {
	if options.Seed, err = join.Address(cfg.Server); err == nil && cfg.Token != "" {
		options.Token, err = token.Parse(cfg.Token)
	}
	return options, err
}
