package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/podnet"
)

func init() { register(pingCommand) }

func pingCommand() *cobra.Command {
	var count int
	cmd := &cobra.Command{
		Use:   "ping NODE",
		Short: "Show the path and the round trip from this node to another, over the pod network",
		Long: `Ping asks the postern on this node to send echo requests to another node, the way
that pods' packets go, a second apart. Each answer shows the path: direct, or
relayed by which server. With wireguard-native the first answers may be relayed
while a direct path is being found. The exit status is 1 at the first request
that gets no answer, and the error says what to check.`,
		Example: `  postern ping shop-2
  postern ping shop-2 --count 1 -o json`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if count < 1 {
				return errors.New("--count must be 1 or more")
			}
			var pongs []podnet.Pong
			for len(pongs) < count && (len(pongs) == 0 || background.Pause(cmd.Context(), time.Second)) {
				pong, err := callServer[podnet.Pong](cmd, podnet.PingPath, podnet.PingRequest{Node: args[0]})
				if err != nil {
					return err
				}
				if pongs = append(pongs, pong); !wantsJSON(cmd) {
					_, _ = fmt.Fprintln(cmd.OutOrStdout(), plaintext.Line(describePong(pong), maxCellSize))
				}
			}
			if wantsJSON(cmd) {
				return printJSON(cmd.OutOrStdout(), pongs)
			}
			return nil
		},
	}
	cmd.Flags().IntVar(&count, "count", 3, "How many requests to send")
	return addOutputFlag(addClientFlags(cmd))
}

func describePong(pong podnet.Pong) string {
	path := fmt.Sprint("direct to ", pong.Address)
	if pong.Path == podnet.Relayed {
		path = "relayed by " + pong.Server
	}
	return fmt.Sprintf("%s: %s, round trip %.2f ms", pong.Node, path, pong.RoundTrip.Seconds()*1000)
}
