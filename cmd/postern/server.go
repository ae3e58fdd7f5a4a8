//go:build linux

package main

import (
	"context"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/cli"
	"github.com/postern-project/postern/host/app"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

func init() { register(serverCommand) }

func serverCommand() *cobra.Command {
	return cli.Daemon{Role: config.RoleServer, Run: runServer}.Command(&cobra.Command{
		Use:   "server",
		Short: "Run a control plane, and the tunnels' far end",
		Long: `Run etcd, the Kubernetes control plane and the end of the tunnels that agents dial.
The server is a node too, unless --disable-agent is set. With --kubeconfig it runs
only the tunnels and the policies, for a cluster that already exists.

Each flag is also a key in /etc/postern/config.yaml, and a POSTERN_* variable.`,
		Example: `  postern server --egress-selector-mode pod
  postern server --disable-agent --data-dir ~/cluster
  postern server --server https://192.0.2.10:6443 --token-file token
  postern server --cluster-reset --cluster-reset-restore-path snapshot.zip`,
	})
}

func runServer(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger) error {
	if cfg.Attached() {
		return app.Run(ctx, cfg, dir, log, app.AttachedServer())
	}
	if done, err := resetCluster(ctx, cfg, dir, log); done || err != nil {
		return err
	}
	return app.Run(ctx, cfg, dir, log, app.Server(cfg))
}
