package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

// addClientFlags gives a command, and the subcommands that it adds, --config and --data-dir.
func addClientFlags(cmd *cobra.Command, subcommands ...*cobra.Command) *cobra.Command {
	config.AddFlags(cmd.PersistentFlags(), config.RoleClient)
	cmd.AddCommand(subcommands...)
	return cmd
}

// clientConfig reads the same files and variables as the server does.
func clientConfig(cmd *cobra.Command) (*config.Config, error) {
	return config.Load(cmd.Flags(), config.RoleClient)
}

// adminClient reaches the server or the agent that the command's flags lead to.
func adminClient(cmd *cobra.Command) (*admin.Client, error) {
	cfg, err := clientConfig(cmd)
	// A slip in a file must not lock an operator out of the server that still runs.
	if dir := cmd.Flag("data-dir"); err != nil && dir.Changed && !cmd.Flag("config").Changed {
		first, _, _ := strings.Cut(err.Error(), "\n")
		warn(cmd, first)
		cfg, err = config.Parse(config.RoleClient, "--data-dir", dir.Value.String())
	}
	if err != nil {
		return nil, err
	}
	return admin.NewClient(admin.Find(datadir.Dir(cfg.DataDir))), nil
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

// listCommand completes an ls that prints what the running server answers at path.
func listCommand[T any](path, header string, row func(T) []string, cmd *cobra.Command) *cobra.Command {
	cmd.Use, cmd.Aliases, cmd.Args = "ls", []string{"list"}, cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		items, err := callServer[[]T](cmd, path, struct{}{})
		if err != nil {
			return err
		}
		rows := make([][]string, len(items))
		for i, item := range items {
			rows[i] = row(item)
		}
		return printList(cmd, items, strings.Fields(header), rows)
	}
	return addOutputFlag(cmd)
}
