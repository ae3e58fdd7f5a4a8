//go:build linux

package main

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/datastore"
)

func init() { register(memberCommand) }

func memberCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "member",
		Short:   "List and remove the members of the embedded etcd",
		Long:    "Each server is a member of the embedded etcd. These commands ask the server that runs on this host.",
		Example: "  postern member ls\n  postern member remove server-3",
	}
	return addClientFlags(cmd, memberListCommand(), memberRemoveCommand())
}

func memberListCommand() *cobra.Command {
	return listCommand(datastore.MembersPath, "NAME ID ROLE ADDRESS SIZE REVISION STATE", memberRow, &cobra.Command{
		Short:   "List the members, with their role and health",
		Long:    "Ask each member how it is. This works without a quorum.",
		Example: "  postern member ls -o json",
	})
}

func memberRow(m datastore.Member) []string {
	size, revision := "", ""
	if m.Version != "" {
		size, revision = humanize.IBytes(uint64(m.DBSize)), strconv.FormatInt(m.Revision, 10)
	}
	return []string{m.Name, m.ID, string(m.Role), m.PeerURL, size, revision, cmp.Or(m.Problem, "healthy")}
}

func memberRemoveCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "remove NAME|ID",
		Aliases: []string{"rm"},
		Short:   "Remove a member, unless the rest would have no quorum",
		Long:    "Take a server out of etcd. If it is running it stops, and it keeps its data but does not start on it again.",
		Example: "  postern member remove server-3",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			removed, err := callServer[datastore.Member](cmd, datastore.RemovePath, datastore.RemoveRequest{Member: args[0]})
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Removed member %s (%q)\n", removed.ID, cmp.Or(removed.Name, removed.PeerURL))
			return err
		},
	}
}
