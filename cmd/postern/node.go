//go:build linux

package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/plaintext"
)

func init() { register(nodeCommand) }

func nodeCommand() *cobra.Command {
	list := listCommand(join.ListNodesPath, "NAME STATE VERSION JOINED-WITH SINCE", nodeRow, &cobra.Command{
		Short:   "List the nodes that have joined, and the names that were revoked",
		Example: "  postern node ls -o json",
	})
	return addClientFlags(&cobra.Command{
		Use:     "node",
		Short:   "List the nodes, and revoke one that is lost or stolen",
		Example: "  postern node ls\n  postern node revoke shop-12",
	}, list, nodeRevokeCommand())
}

func nodeRow(n join.NodeInfo) []string {
	state, since := string(n.State), ""
	if !n.Registered && state != "revoked" {
		state += ", no Node"
	}
	if !n.Since.IsZero() {
		since = n.Since.Format(time.RFC3339)
	}
	return []string{n.Name, state, n.Version, n.JoinedWith, since}
}

func nodeRevokeCommand() *cobra.Command {
	return addOutputFlag(&cobra.Command{
		Use:   "revoke NAME",
		Short: "End every credential on a node's disk, and free its name",
		Long: `Every server then refuses the node's tunnel, its kubelet and kube-proxy certificates and its
pods' tokens. Its Node and its pods are deleted, and a new machine may join under the name.
It works after kubectl delete node too, and for a name that never got a Node.

All clients of the API reconnect once, since that alone ends the node's open watches.`,
		Example: "  postern node revoke shop-12",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			done, err := callServer[join.Revocation](cmd, join.RevokeNodePath, args[0])
			if err == nil {
				err = printAs(cmd, done, printRevocation)
			}
			if err == nil && done.Unfinished != "" {
				return fmt.Errorf("the revocation is stored but not complete; mend this and run the command again:\n%s", done.Unfinished)
			}
			return err
		},
	})
}

func printRevocation(w io.Writer, r join.Revocation) error {
	lines := []string{"Revoked node " + r.Node + ".", "No pod on it has a Secret."}
	if len(r.Secrets) > 0 {
		lines[1] = "It could read these Secrets, so change them:"
	}
	for _, secret := range r.Secrets {
		lines = append(lines, "  "+secret)
	}
	cure := map[string]string{
		"server token": "It gives out the CA keys, so run postern token rotate, and go on as docs/recovery.md says for a leaked token.",
		"agent token":  "End it with: postern token rotate --agent",
	}
	switch {
	case r.JoinedWith == "":
		lines = append(lines, "No record says which token it joined with, or that it ever did: check the name. A token on its disk may still be valid.")
	case !r.TokenValid && r.JoinedWith == "server token":
		lines = append(lines, "The token that it joined with (server token) is no longer valid, but opens older snapshots and the CA keys in them.")
	case !r.TokenValid:
		lines = append(lines, "The token that it joined with ("+r.JoinedWith+") is no longer valid.")
	default:
		lines = append(lines, fmt.Sprintf("The token that it joined with (%s) is still valid, and joins other machines. %s",
			r.JoinedWith, cmp.Or(cure[r.JoinedWith], "End it with: postern token delete "+r.JoinedWith)))
	}
	for i, line := range lines {
		lines[i] = plaintext.Line(line, maxCellSize)
	}
	_, err := fmt.Fprintln(w, strings.Join(lines, "\n"))
	return err
}
