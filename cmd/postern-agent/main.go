//go:build linux

// Command postern-agent is `postern agent` for a node whose kubelet something else runs.
// Built with -tags=tunnelonly it links nothing of the server, and so takes much less memory.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/cli"
	"github.com/postern-project/postern/host/app/tunnelonly"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/version"
)

func main() {
	root := cli.Daemon{Role: config.RoleAgent, Check: tunnelonly.Check, Run: tunnelonly.Run}.Command(&cobra.Command{
		Use:   "postern-agent",
		Short: "Hold a node's tunnels to the servers",
		Long: `Hold a tunnel to each server, as postern agent does with --disable-kubelet or --kubeconfig.
It takes the same flags, keys and variables, and needs one of those two. The data directory
suits both programs, and postern status and postern certificate work with either.`,
		Example:       "  postern-agent --server https://192.0.2.10:6443 --token-file agent-token --disable-kubelet",
		Version:       version.String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	})
	root.CompletionOptions.DisableDefaultCmd = true
	cli.ExplainSlips(root)
	os.Exit(cli.Run(root))
}
