//go:build linux

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/purge"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/plaintext"
)

func killAndPurge(cmd *cobra.Command, cfg *config.Config, confirmed bool) error {
	plan, err := purge.New(cfg)
	if err != nil {
		return err
	}
	out := cmd.OutOrStdout()
	printPlan(out, plan, cfg.DataDir)
	if !confirmed && !confirm(cmd) {
		return errors.New("nothing was stopped or removed; answer yes, or give --yes")
	}
	// A server without a node needs no root, and has no pods.
	if _, err := os.Stat(datadir.Dir(cfg.DataDir).Path("agent", "etc")); err == nil || os.Geteuid() == 0 {
		killed, err := killAll(cmd, cfg.DataDir)
		if err != nil {
			return err
		}
		if killed.Ran {
			fmt.Fprintf(out, "Pods stopped: %d.\n", killed.Pods)
		}
	}
	if err := plan.Run(); err != nil {
		return err
	}
	_, err = fmt.Fprintln(out, "Purged. If the cluster goes on, run kubectl delete node there to free this host's name.")
	return err
}

func printPlan(w io.Writer, plan *purge.Plan, dataDir string) {
	const most = 8
	say := func(format string, args ...any) { fmt.Fprintln(w, plaintext.Line(fmt.Sprintf(format, args...), 4096)) }
	say("This stops the pods and removes, for good, what Postern stored for %s:", dataDir)
	for _, group := range plan.Remove {
		say("  %s", group.Kind)
		for _, path := range group.Paths[:min(len(group.Paths), most)] {
			say("    %s", path)
		}
		if len(group.Paths) > most {
			say("    and %d more", len(group.Paths)-most)
		}
	}
	say("It keeps the configuration, the programs and persistent volumes.")
	for _, path := range plan.Keep {
		say("It keeps %s", path)
	}
	if plan.TokensTo != "" {
		say("It keeps every snapshot (%d on this host), and moves the server token, which a restore needs, to %s", plan.Snapshots, plan.TokensTo)
	}
	if slices.ContainsFunc(plan.Remove, func(g purge.Group) bool { return g.Kind == purge.ClusterData }) {
		say("WARNING: unless another server runs, this is the cluster's only copy of its data.")
		if plan.Snapshots == 0 && !plan.Elsewhere {
			say("WARNING: this host has no snapshot. To keep one, start the server and run postern etcd-snapshot save. A snapshot kept elsewhere needs server/token: copy it first.")
		}
	}
}

// confirm gives up at an interrupt, which a read alone would not.
func confirm(cmd *cobra.Command) bool {
	cmd.PrintErr("Type yes to go on: ")
	answer := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(io.LimitReader(cmd.InOrStdin(), 100)).ReadString('\n')
		answer <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case word := <-answer:
		return word == "yes" || word == "y"
	case <-cmd.Context().Done():
		return false
	}
}
