// Command postern runs a Kubernetes control plane that reaches its nodes
// through tunnels, and the agent that holds those tunnels.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/plaintext"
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

func main() { os.Exit(run()) }

func run() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// The first signal asks for a clean stop; a second ends the process at once.
	context.AfterFunc(ctx, stop)
	root := rootCommand()
	root.SetArgs(withDoubleDashes(root, os.Args[1:]))
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	for line := range strings.Lines(strings.TrimSpace("Error: " + err.Error())) {
		fmt.Fprintln(os.Stderr, plaintext.Line(strings.TrimRight(line, "\n"), 4096))
	}
	return 1
}
