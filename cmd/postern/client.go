package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

// addClientFlags gives a command, and those below it, --config and --data-dir.
func addClientFlags(cmd *cobra.Command) {
	config.AddFlags(cmd.PersistentFlags(), config.RoleClient)
}

// clientConfig reads the same files and variables as the server does.
func clientConfig(cmd *cobra.Command) (*config.Config, error) {
	return config.Load(cmd.Flags(), config.RoleClient)
}

func adminClient(cmd *cobra.Command) (*admin.Client, error) {
	cfg, err := clientConfig(cmd)
	if err != nil {
		return nil, err
	}
	return admin.NewClient(datadir.Dir(cfg.DataDir).AdminSocket()), nil
}

// callServer asks the running server that the command's flags lead to.
func callServer[Out, In any](cmd *cobra.Command, path string, in In) (Out, error) {
	client, err := adminClient(cmd)
	if err != nil {
		var none Out
		return none, err
	}
	return admin.Call[In, Out](cmd.Context(), client, path, in)
}

// callEitherRole asks the running server, or else the running agent.
func callEitherRole[Out any](ctx context.Context, cmd *cobra.Command, path string) (answer Out, err error) {
	cfg, err := clientConfig(cmd)
	if err != nil {
		return answer, err
	}
	ask := func(role config.Role) (Out, error) {
		return admin.Call[struct{}, Out](ctx, admin.NewClient(admin.Socket(datadir.Dir(cfg.DataDir), role)), path, struct{}{})
	}
	if answer, err = ask(config.RoleServer); errors.Is(err, admin.ErrNotRunning) {
		if fromAgent, agentErr := ask(config.RoleAgent); !errors.Is(agentErr, admin.ErrNotRunning) {
			return fromAgent, agentErr
		}
	}
	return answer, err
}
