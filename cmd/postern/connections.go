//go:build linux

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/plaintext"
)

func init() { register(connectionsCommand) }

func connectionsCommand() *cobra.Command {
	var watch bool
	cmd := &cobra.Command{
		Use:   "connections",
		Short: "List the API server's open connections and the latest failures",
		Long: `Connections lists what the running server carries now, and its latest 100
failures. Failures with the same target and reason share a row.

With --watch it goes on, with one line each time that a connection opens,
closes or fails; with -o json each line is a JSON object.`,
		Example: `  postern connections
  postern connections --watch
  postern connections -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if watch {
				return watchConnections(cmd)
			}
			now, err := callServer[egress.Connections](cmd, egress.ConnectionsPath, struct{}{})
			if err != nil {
				return err
			}
			return printAs(cmd, now, printConnections)
		},
	}
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "Keep printing as connections open, close and fail")
	return addOutputFlag(addClientFlags(cmd, closeConnectionsCommand()))
}

func printConnections(w io.Writer, now egress.Connections) error {
	var open, failures [][]string
	for _, r := range now.Open {
		open = append(open, []string{
			strconv.FormatUint(r.ID, 10), r.Target, objectOf(r.Destination), r.Way(), r.Module,
			showSeconds(r.DurationSeconds), showBytes(r.BytesUp), showBytes(r.BytesDown),
		})
	}
	if err := printTable(w, []string{"ID", "TARGET", "OBJECT", "ROUTE", "POLICY", "AGE", "UP", "DOWN"}, open); err != nil || len(now.Failures) == 0 {
		return err
	}
	for _, r := range now.Failures {
		failures = append(failures, []string{showSeconds(time.Since(r.Time).Seconds()) + " ago", strconv.Itoa(r.Repeats + 1), r.Target, r.Failure.Error()})
	}
	if _, err := fmt.Fprintln(w); err != nil {
		return err
	}
	return printTable(w, []string{"FAILED", "TIMES", "TARGET", "ERROR"}, failures)
}

func watchConnections(cmd *cobra.Command) error {
	client, err := adminClient(cmd)
	if err != nil {
		return err
	}
	return admin.Watch(cmd.Context(), client, egress.WatchPath, struct{}{}, func(r egress.Record) error {
		if !wantsJSON(cmd) {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), plaintext.Line(describeRecord(r), 2*maxCellSize))
			return err
		}
		line, err := json.Marshal(r)
		if err == nil {
			_, err = cmd.OutOrStdout().Write(escapeUnprintable(string(line) + "\n"))
		}
		return err
	})
}

func describeRecord(r egress.Record) string {
	after, detail := r.ConnectSeconds, r.Way()+"  "+objectOf(r.Destination)
	switch {
	case r.Failure != nil:
		detail = r.Failure.Error()
	case r.State == egress.StateClosed:
		after = r.DurationSeconds
		detail += fmt.Sprintf("  %s up, %s down in %s", showBytes(r.BytesUp), showBytes(r.BytesDown), showSeconds(after))
		if r.ClosedBy != "" {
			detail += ", by " + r.ClosedBy
		}
	}
	at := r.Time.Add(time.Duration(after * float64(time.Second)))
	return fmt.Sprintf("%s  %-6s  #%d  %s  %s", at.Local().Format(time.TimeOnly), r.State, r.ID, cmp.Or(r.Target, "-"), detail)
}

// objectOf names a destination as postern explain takes it.
func objectOf(d egress.Destination) string {
	switch {
	case d.Pod != "":
		return "pod/" + d.Pod
	case d.Node != "":
		return "node/" + d.Node
	case d.Service != "":
		return "svc/" + d.Service
	}
	return "-"
}

func showBytes(n int64) string {
	if n < 1<<10 {
		return fmt.Sprintf("%dB", n)
	}
	value, units := float64(n)/(1<<10), "KMGTPE"
	for ; value >= 1<<10; value /= 1 << 10 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f%ciB", value, units[0])
}
