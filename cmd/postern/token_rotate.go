//go:build linux

package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/bootstrap"
)

func tokenRotateCommand() *cobra.Command {
	var order bootstrap.TokenRotation
	cmd := &cobra.Command{
		Use:   "rotate",
		Short: "Replace the server token, or the agent token",
		Long: `Replace the server token, or with --agent the agent token. Run it on one server, with all of them up.
Servers and joined nodes carry on, and the old token joins nothing more. If it is cut short, run it again.

A snapshot needs the server token that was valid when it was saved.`,
		Example: "  postern token rotate\n  postern token rotate --agent --new-token \"$(cat new-agent-token)\"",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flag("new-token").Changed && order.New == "" {
				return errors.New("--new-token is empty; leave it out for a random token")
			}
			afterwards := `Store it with your backups, and save a new snapshot: older snapshots need the older token,
which each server keeps in server/former-tokens. A server ignores the older token in its configuration.`
			if order.Agent {
				afterwards = "Joined nodes carry on. One that must join again, as after its certificates have expired, needs the new token."
			}
			return runSteps(cmd, bootstrap.RotateTokenPath, order, afterwards)
		},
	}
	cmd.Flags().BoolVar(&order.Agent, "agent", false, "Replace the agent token")
	cmd.Flags().StringVar(&order.New, "new-token", "", "The new token (default a random one)")
	cmd.Flags().StringVarP(&order.Old, "token", "t", "", "Refuse unless this is the token to be replaced")
	return cmd
}
