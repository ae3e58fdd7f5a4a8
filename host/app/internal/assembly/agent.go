package assembly

import (
	"slices"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/attach/link"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/token"
)

// Joined is an agent of a managed cluster, less the modules that a server's own node has too.
var Joined = slices.Concat(Common, []fx.Option{
	process.Module,
	fx.Provide(configuredServer),
	health.Ready,
	announceAgent((*agent.Link).Up),
})

// AttachedAgent holds a node's tunnels to attached servers. It needs a *rest.Config.
var AttachedAgent = slices.Concat(Common, []fx.Option{
	link.Module,
	health.Ready,
	announceAgent((*link.Link).Up),
})

func configuredServer(cfg *config.Config) (options agent.Options, err error) {
	if options.Seed, err = join.Address(cfg.Server); err == nil && cfg.Token != "" {
		options.Token, err = token.Parse(cfg.Token)
	}
	return options, err
}
