// Package tunnelonly is the agent that holds tunnels and runs no kubelet. It has the same
// modules as in package app, but a program that imports only this one is a fraction of the size.
package tunnelonly

import (
	"context"
	"errors"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/app/internal/assembly"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/kubeapi"
)

// Check refuses the configuration of an agent that runs its kubelet.
func Check(cfg *config.Config) error {
	if !cfg.DisableKubelet && !cfg.Attached() {
		return errors.New("this program only holds tunnels; set disable-kubelet or kubeconfig, or run a whole node with: postern agent")
	}
	return nil
}

// Run runs the agent until ctx ends.
func Run(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger) error {
	if err := Check(cfg); err != nil {
		return err
	}
	if cfg.Attached() {
		return assembly.Serve(ctx, cfg, dir, log, fx.Options(assembly.AttachedAgent...), fx.Provide(kubeapi.Configured))
	}
	return assembly.Serve(ctx, cfg, dir, log, fx.Options(assembly.Joined...), agent.Module)
}
