//go:build linux

package main

import (
	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/routes"
)

func init() { register(routesCommand) }

func routesCommand() *cobra.Command {
	var node, kind string
	cmd := &cobra.Command{
		Use:   "routes",
		Short: "List the addresses that the running server knows, and their nodes",
		Long: `Routes lists the route index: each node's addresses, names and pod CIDRs, each
pod's IPs and host ports, and each Service's ports, with the node that it
belongs to and whether that node's agent is connected.

These are the facts that policies decide on. For the decision on one address
and port, use postern explain.`,
		Example: `  postern routes
  postern routes --node edge-1
  postern routes --kind service -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			listed, err := callServer[[]egress.ListedRoute](cmd, egress.RoutesPath, egress.RoutesRequest{Node: node, Kind: routes.EntryKind(kind)})
			if err != nil {
				return err
			}
			rows := make([][]string, len(listed))
			for i, r := range listed {
				rows[i] = []string{r.Address, string(r.Kind), r.Object, r.Node, r.Agent, r.Note}
			}
			return printList(cmd, listed, []string{"ADDRESS", "KIND", "OBJECT", "NODE", "AGENT", "NOTE"}, rows)
		},
	}
	cmd.Flags().StringVar(&node, "node", "", "Only what is on this node")
	cmd.Flags().StringVar(&kind, "kind", "", "Only this kind: node, pod-cidr, pod, host-port or service")
	var kinds []string
	for _, k := range routes.EntryKinds {
		kinds = append(kinds, string(k))
	}
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc("kind", cobra.FixedCompletions(kinds, cobra.ShellCompDirectiveNoFileComp))
	return addOutputFlag(addClientFlags(cmd))
}
