//go:build linux

package main

import (
	"context"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/app"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/logging"
)

func init() { register(serverCommand) }

func serverCommand() *cobra.Command {
	return daemonCommand(config.RoleServer, runServer, &cobra.Command{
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

type daemonFunc func(context.Context, *config.Config, datadir.Dir, *slog.Logger) error

// daemonCommand completes a command that holds a data directory until it is stopped.
func daemonCommand(role config.Role, run daemonFunc, cmd *cobra.Command) *cobra.Command {
	cmd.Args = cobra.NoArgs
	config.AddFlags(cmd.Flags(), role)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := config.Load(cmd.Flags(), role)
		if err != nil {
			return err
		}
		lock, err := datadir.Open(cfg.DataDir)
		if err != nil {
			return err
		}
		defer lock.Close()
		if err := cfg.RecordFirstStart(); err != nil {
			return err
		}
		log := logging.New(cmd.ErrOrStderr(), cfg.LogFormat, cfg.Debug)
		logging.Capture(log)
		return run(cmd.Context(), cfg, lock.Dir, log)
	}
	return cmd
}
