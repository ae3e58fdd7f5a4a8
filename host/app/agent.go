package app

import (
	"slices"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/agent/autonomous"
	"github.com/postern-project/postern/host/app/internal/assembly"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/node"
)

// Agent is a node of a managed cluster.
func Agent(cfg *config.Config) fx.Option { return fx.Options(agentModules(cfg)...) }

func agentModules(cfg *config.Config) []fx.Option {
	return slices.Concat(assembly.Joined, nodeModules(cfg), []fx.Option{preflightFirst})
}

// nodeModules are what an agent has in common with a server that is a node.
func nodeModules(cfg *config.Config) []fx.Option {
	if cfg.DisableKubelet {
		return []fx.Option{agent.Module}
	}
	return []fx.Option{agent.Module, autonomous.Module, node.Module}
}
