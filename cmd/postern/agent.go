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

func init() { register(agentCommand) }

func agentCommand() *cobra.Command {
	return cli.Daemon{Role: config.RoleAgent, Run: runAgent}.Command(&cobra.Command{
		Use:   "agent",
		Short: "Run a node, and hold its tunnels to the servers",
		Long: `Join a cluster, hold a tunnel to each of its servers, and run containerd, the kubelet
and kube-proxy. With --disable-kubelet or --kubeconfig it holds only the tunnels,
which the program postern-agent does in less memory.

Each flag is also a key in /etc/postern/config.yaml, and a POSTERN_* variable.`,
		Example: `  postern agent --server https://192.0.2.10:6443 --token-file agent-token
  postern agent --server https://192.0.2.10:6443 --token-file agent-token --disable-kubelet`,
	})
}

func runAgent(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger) error {
	if cfg.Attached() {
		return app.Run(ctx, cfg, dir, log, app.AttachedAgent())
	}
	return app.Run(ctx, cfg, dir, log, app.Agent(cfg))
}
