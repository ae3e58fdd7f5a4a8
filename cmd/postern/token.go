//go:build linux

package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/join"
)

func init() { register(tokenCommand) }

func tokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "token",
		Short:   "Manage expiring tokens that join agents, and rotate the two lasting ones",
		Example: "  postern token create --ttl 1h\n  postern token ls",
	}
	return addClientFlags(cmd, tokenCreateCommand(), tokenListCommand(), tokenDeleteCommand(), tokenRotateCommand())
}

func tokenCreateCommand() *cobra.Command {
	var order join.TokenOrder
	cmd := &cobra.Command{
		Use:   "create",
		Short: "Print a new agent token",
		Long:  "Print a new agent token. It is shown only once. A node that has joined stays when its token ends.",
		Example: `  postern token create --ttl 1h --description "site 14" > agent-token
  postern token create --ttl 720h --uses 1 --node-name shop-14`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			created, err := callServer[join.NewToken](cmd, join.CreateTokenPath, order)
			if err != nil {
				return err
			}
			if created.Uses != order.Uses || created.NodeName != order.NodeName {
				return fmt.Errorf("the running server is too old for --uses and --node-name; remove the token that it made with: postern token delete %s", created.ID)
			}
			if wantsJSON(cmd) {
				return printJSON(cmd.OutOrStdout(), created)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), created.Token)
			return err
		},
	}
	cmd.Flags().DurationVar(&order.TTL, "ttl", 24*time.Hour, "How long the token joins agents; 0 means until it is deleted")
	cmd.Flags().IntVar(&order.Uses, "uses", 0, "How many machines it joins; 0 means any number")
	cmd.Flags().StringVar(&order.NodeName, "node-name", "", "The only name under which it joins")
	cmd.Flags().StringVar(&order.Description, "description", "", "What the token is for")
	return addOutputFlag(cmd)
}

func tokenListCommand() *cobra.Command {
	return listCommand(join.ListTokensPath, "ID STATE EXPIRES DESCRIPTION USES NODE", tokenRow, &cobra.Command{
		Short:   "List the tokens, without their secrets",
		Example: "  postern token ls -o json",
	})
}

func tokenRow(t join.TokenInfo) []string {
	state, expires := "valid", "never"
	if !t.Expires.IsZero() {
		expires = t.Expires.Format(time.RFC3339)
	}
	if t.Expired(time.Now()) {
		state = "expired"
	} else if !t.Usable(time.Now()) {
		state = "used-up"
	}
	uses := ""
	if t.Uses > 0 {
		uses = fmt.Sprintf("%d/%d", t.Used, t.Uses)
	}
	return []string{t.ID, state, expires, t.Description, uses, t.NodeName}
}

func tokenDeleteCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "delete ID|TOKEN...",
		Short:   "Delete tokens; the nodes that joined with them stay",
		Example: "  postern token delete k2x7wq4m",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			for _, arg := range args {
				deleted, err := callServer[join.TokenInfo](cmd, join.DeleteTokenPath, arg)
				if err != nil {
					return err
				}
				if _, err := fmt.Fprintln(cmd.OutOrStdout(), "Deleted token", deleted.ID); err != nil {
					return err
				}
			}
			return nil
		},
	}
}
