// Package images decides where a node's containerd gets images: from the mirrors
// in registries.yaml, and with embedded-registry from other nodes.
package images

import (
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/images/internal/share"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

// Module provides a node's Service, and its lines in postern status.
var Module = fx.Module("images", fx.Provide(
	newService,
	func(s *Service) health.Out { return health.Out{Check: health.Check{Name: "images", Report: s.report}} },
))

// ServerModule has a server tell nodes which of them has an image, if embedded-registry is set.
var ServerModule = fx.Module("shared images", fx.Provide(track))

func track(lc fx.Lifecycle, cfg *config.Config, agents *tunnel.Server, gate *join.Gate, nodes *join.Registry, log *slog.Logger) supervisor.Outs {
	if !cfg.EmbeddedRegistry {
		return supervisor.Outs{}
	}
	tracker := share.NewTracker(agents, nodes, share.Port, log)
	// It keeps a stream open to each node, so it must stop before the server waits for open streams.
	startup.Add(lc, startup.Step{Name: "shared images", Needs: startup.ControllersSynced}).Append(background.Hook(tracker.Run))
	return supervisor.Outs{Routes: tracker.Routes(gate.Node)}
}
