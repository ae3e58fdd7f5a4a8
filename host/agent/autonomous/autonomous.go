// Package autonomous gives an agent node-autonomy.
package autonomous

import (
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent/internal/autonomy"
	"github.com/postern-project/postern/host/agent/internal/offlineapi"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/nodeinfo"
)

// Module goes beside the agent's. It does nothing unless the node's description is autonomous.
var Module = fx.Module("autonomy", fx.Provide(provide))

type out struct {
	fx.Out
	Cache  offlineapi.Cache
	Checks []health.Check `group:"health,flatten"`
}

func provide(dir datadir.Dir, node nodeinfo.Description, log *slog.Logger) out {
	if !node.Autonomous {
		return out{}
	}
	cache := autonomy.New(node.Name, offlineapi.Dir(dir.Agent()), log)
	return out{Cache: cache, Checks: []health.Check{{Name: "autonomy", Report: cache.Report}}}
}
