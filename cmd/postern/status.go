package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/plaintext"
)

const (
	statusTimeout = 15 * time.Second
	// healthyRows keeps thousands of agents from hiding the one line that matters.
	healthyRows = 20
)

func init() { register(statusCommand) }

func statusCommand() *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the health of the server or agent on this host",
		Long: `Show the state of each part: child processes, etcd members, snapshots, agents,
policies and certificates. The exit status is 1 if any of them is unhealthy.`,
		Example: `  postern status
  postern status -o json | jq '.checks[] | select(.healthy | not)'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, err := fetchStatus(cmd)
			if err != nil {
				return err
			}
			err = printAs(cmd, report, func(w io.Writer, r health.Report) error { return printStatus(w, r, all) })
			return errors.Join(err, statusError(report))
		},
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, fmt.Sprintf("List every healthy item, not only %d of each kind", healthyRows))
	return addOutputFlag(addClientFlags(cmd))
}

func fetchStatus(cmd *cobra.Command) (health.Report, error) {
	client, err := adminClient(cmd)
	if err != nil {
		return health.Report{}, err
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), statusTimeout)
	defer cancel()
	report, err := admin.Call[struct{}, health.Report](ctx, client, health.StatusPath, struct{}{})
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("postern did not answer within %s; check that its process is not stopped or out of memory", statusTimeout)
	}
	return report, err
}

func printStatus(w io.Writer, report health.Report, all bool) error {
	var rows [][]string
	for _, result := range report.Checks {
		healthy := 0
		for _, item := range result.Items {
			state := "FAILING"
			if item.Healthy {
				state = "ok"
				if healthy++; healthy > healthyRows && !all {
					continue
				}
			}
			rows = append(rows, []string{result.Name, item.Name, state, item.Detail})
		}
		if healthy > healthyRows && !all {
			rows = append(rows, []string{result.Name, "...", "ok", fmt.Sprintf("%d more; --all lists them", healthy-healthyRows)})
		}
	}
	state := "not ready"
	if report.Ready {
		state = "ready"
	}
	if _, err := fmt.Fprintf(w, "postern %s: %s, up %s\n\n", plaintext.Line(report.Version, maxCellSize), state, time.Since(report.Started).Round(time.Second)); err != nil {
		return err
	}
	return printTable(w, []string{"CHECK", "NAME", "STATE", "DETAIL"}, rows)
}

func statusError(report health.Report) error {
	if report.Healthy {
		return nil
	}
	if report.Phase != health.Running {
		return fmt.Errorf("postern is %s", report.Phase)
	}
	var failing []string
	for _, result := range report.Checks {
		if !result.Healthy {
			failing = append(failing, result.Name)
		}
	}
	return fmt.Errorf("unhealthy: %s", strings.Join(failing, ", "))
}
