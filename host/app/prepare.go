package app

import (
	"context"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/app/internal/assembly"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controlplane"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/node"
)

// preflight holds the results of whichever checks a role has.
type preflight struct {
	fx.In
	Programs controlplane.Programs `optional:"true"`
	Ports    controlplane.Ports    `optional:"true"`
	Machine  *node.Machine         `optional:"true"`
}

// preflightFirst gives no part the data directory before the checks have passed,
// so a machine that lacks something is told so before anything is written.
var preflightFirst = fx.Decorate(func(dir datadir.Dir, _ preflight) datadir.Dir { return dir })

// remoteIdentity fetches the CA keys where they may have to come over the network.
// Most of a server is constructed from them, so a small application of its own waits
// for them, and answers commands and probes meanwhile.
func remoteIdentity(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger) (fx.Option, error) {
	joining := cfg.Server != "" && !datastore.HasData(dir.Etcd())
	if cfg.Role != config.RoleServer || cfg.Attached() || !joining && len(cfg.DatastoreEndpoint) == 0 {
		return fx.Options(), nil
	}
	var id *bootstrap.Identity
	load := func(lc fx.Lifecycle, vault bootstrap.Vault) {
		startup.Add(lc, startup.Step{Name: "CA keys"}).Append(fx.StartHook(func(ctx context.Context) (err error) {
			id, err = bootstrap.Load(ctx, cfg, dir, vault, log)
			return err
		}))
	}
	parts := fx.Options(fx.Options(assembly.Common...), controlplane.Preflight, preflightFirst, fx.Provide(datastore.NewVault), fx.Invoke(load))
	if !cfg.DisableAgent && !cfg.DisableKubelet {
		parts = fx.Options(parts, fx.Provide(node.Preflight))
	}
	quiet := *cfg
	quiet.Warnings = nil // the server itself logs them
	// A start that is cut short returns while its hook still runs, and may yet write id.
	if err := assembly.Run(ctx, &quiet, dir, log, parts, func(context.Context) {}); err != nil || ctx.Err() != nil {
		return nil, err
	}
	return fx.Replace(id), nil
}
