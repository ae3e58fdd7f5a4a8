package app

import (
	"slices"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/node"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/token"
)

// Agent is a node of a managed cluster.
func Agent(cfg *config.Config) fx.Option { return fx.Options(agentModules(cfg)...) }

func agentModules(cfg *config.Config) []fx.Option {
	return slices.Concat(common, nodeModules(cfg), []fx.Option{
		preflightFirst,
		process.Module,
		fx.Provide(configuredServer),
		health.Ready,
		announceAgent((*agent.Link).Up),
	})
}

// nodeModules are what an agent has in common with a server that is a node.
func nodeModules(cfg *config.Config) []fx.Option {
	if cfg.DisableKubelet {
		return []fx.Option{agent.Module}
	}
	return []fx.Option{agent.Module, node.Module}
}

func configuredServer(cfg *config.Config) (options agent.Options, err error) {
	if options.Seed, err = join.Address(cfg.Server); err == nil && cfg.Token != "" {
		options.Token, err = token.Parse(cfg.Token)
	}
	return options, err
}
