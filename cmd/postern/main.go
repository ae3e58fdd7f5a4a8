// Command postern runs a Kubernetes control plane that reaches its nodes
// through tunnels, and the agent that holds those tunnels.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/cli"
	"github.com/postern-project/postern/host/version"
)

// commands is filled by each command's file, so that a build for a system
// without servers and agents simply lacks them.
var commands []func() *cobra.Command

func register(command func() *cobra.Command) { commands = append(commands, command) }

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "postern",
		Short: "A Kubernetes control plane that reaches nodes it has no route to",
		Example: `  postern server --egress-selector-mode pod
  postern agent --server https://192.0.2.10:6443 --token-file agent-token
  postern explain svc/default/webhook:443`,
		Version:       version.String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	for _, command := range commands {
		root.AddCommand(command())
	}
	root.SetVersionTemplate("{{.Version}}\n")
	finishUsage(root)
	return root
}

func main() { os.Exit(cli.Run(rootCommand())) }
