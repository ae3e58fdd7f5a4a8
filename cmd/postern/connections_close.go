//go:build linux

package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/egress"
)

func closeConnectionsCommand() *cobra.Command {
	var request egress.CloseRequest
	cmd := &cobra.Command{
		Use:   "close [ID...]",
		Short: "End open connections",
		Long: `Close ends the open connections of this server that match all that is given,
and lists them. The API server opens a new one when it next needs it, and the
policies then decide afresh.`,
		Example: `  postern connections close 17 21
  postern connections close --node shop-12
  postern connections close --service cert-manager/cert-manager-webhook`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			for _, arg := range args {
				id, err := strconv.ParseUint(strings.TrimPrefix(arg, "#"), 10, 64)
				if err != nil {
					return fmt.Errorf("%q is not a connection's ID; postern connections lists them", arg)
				}
				request.IDs = append(request.IDs, id)
			}
			// An unset shell variable must not widen the choice.
			for _, name := range []string{"node", "pod", "service", "target"} {
				switch flag := cmd.Flags().Lookup(name); {
				case flag.Changed && flag.Value.String() == "":
					return fmt.Errorf("--%s is empty", name)
				case flag.Changed && (name == "pod" || name == "service") && strings.Count(flag.Value.String(), "/") != 1:
					return fmt.Errorf("write --%s as NAMESPACE/NAME", name)
				}
			}
			closed, err := callServer[[]egress.Record](cmd, egress.ClosePath, request)
			if err != nil {
				return err
			}
			return printAs(cmd, closed, func(w io.Writer, closed []egress.Record) error {
				if len(closed) == 0 {
					_, err := fmt.Fprintln(w, "No open connection matches.")
					return err
				}
				if _, err := fmt.Fprintf(w, "Closed %d:\n", len(closed)); err != nil {
					return err
				}
				return printConnections(w, egress.Connections{Open: closed})
			})
		},
	}
	cmd.Flags().StringVar(&request.Node, "node", "", "Those to this node or its pods, and those through its agent")
	cmd.Flags().StringVar(&request.Pod, "pod", "", "Those to this pod, as NAMESPACE/NAME")
	cmd.Flags().StringVar(&request.Service, "service", "", "Those to this Service, as NAMESPACE/NAME")
	cmd.Flags().StringVar(&request.Target, "target", "", "Those to this HOST:PORT, as asked for or as dialled")
	cmd.Flags().BoolVar(&request.All, "all", false, "Every open connection")
	return addOutputFlag(cmd)
}
