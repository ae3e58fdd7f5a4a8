//go:build linux

package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/node"
	"github.com/postern-project/postern/host/plaintext"
)

func init() { register(killallCommand) }

func killallCommand() *cobra.Command {
	var purge, yes bool
	cmd := &cobra.Command{
		Use:   "killall",
		Short: "Stop a node's pods and undo its networking",
		Long: `Pods keep running when postern stops, so that a restart does not disturb them.
killall stops the pods of one data directory, and removes their mounts and the
node's links, routes and iptables rules. It deletes no data: the next start
brings the pods back. Stop postern first.

--purge also removes what Postern stored on this host, after saying what and
asking. Snapshots, the configuration and files that others put there stay.`,
		Example: `  systemctl stop postern-agent && postern killall
  postern killall --data-dir /srv/postern
  postern killall --purge`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := clientConfig(cmd)
			if err != nil {
				return err
			}
			if purge {
				return killAndPurge(cmd, cfg, yes)
			}
			killed, err := killAll(cmd, cfg.DataDir)
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), plaintext.Line(killallSummary(killed, cfg.DataDir), 4096))
			return err
		},
	}
	cmd.Flags().BoolVar(&purge, "purge", false, "Also remove what Postern stored: etcd's data, keys, images and logs")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "With --purge, do not ask")
	return addClientFlags(cmd)
}

func killAll(cmd *cobra.Command, dataDir string) (node.Killed, error) {
	killed, err := node.KillAll(cmd.Context(), dataDir)
	for _, warning := range killed.Warnings {
		cmd.PrintErrln("Warning: could not stop the pods in order, so they are killed:", plaintext.Line(warning.Error(), 2048))
	}
	return killed, err
}

func killallSummary(k node.Killed, dataDir string) string {
	if !k.Ran {
		return fmt.Sprintf("Nothing to stop: the node in %s has no pods or network on this machine.", dataDir)
	}
	network := "Removed the pod network."
	if !k.Network {
		network = "Left the pod network to the node that started later."
	}
	return fmt.Sprintf("Pods stopped: %d. Mounts removed: %d. %s The data in %s is kept.", k.Pods, k.Mounts, network, dataDir)
}
