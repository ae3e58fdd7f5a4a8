package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/host/policy/scaffold"
)

func init() { register(policyCommand) }

func policyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "policy",
		Short: "Write, try and install the WASM policies that route connections",
		Long: `A policy is a WASM module that is installed in the cluster, or lies in a server's plugins-dir. It sees
each connection that the API server opens, and may deny it, choose its route, or pass it to the next module.`,
		Example: `  postern policy new no-ssh
  postern policy test no-ssh.wasm cases.yaml
  postern policy replay no-ssh.wasm
  postern policy install no-ssh.wasm
  postern policy ls`,
	}
	return addClientFlags(cmd, policyNewCommand(), policyTestCommand(), policyInspectCommand(), policyListCommand(),
		policyReplayCommand(), policySuggestCommand(), policyPushCommand(),
		policyInstallCommand(), policyHistoryCommand(), policyRollbackCommand(), policyRemoveCommand())
}

func policyNewCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "new NAME",
		Short: "Write a policy project in the new folder NAME",
		Long: `Write a Go project with a working policy, its tests and a copy of the SDK. It builds
with Go 1.24 or later, without a network. NAME may be a path; its last part names the policy.`,
		Example: "  postern policy new no-ssh",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name, err := scaffold.Write(args[0])
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), `Wrote the policy %[1]s. In its folder, edit main.go and run:

  go test .
  %[2]s -o %[1]s.wasm .
  postern policy test %[1]s.wasm cases.yaml

Then, on a server:

  postern policy replay %[1]s.wasm
  postern policy install %[1]s.wasm
`, name, sandbox.BuildCommand)
			return err
		},
	}
}

func policyListCommand() *cobra.Command {
	return listCommand(policy.StatusPath, "NAME STATE MODE ON-FAILURE SHA256 PASS DIRECT TUNNEL DENY UNAVAILABLE FAILED MEAN ORIGIN PROBLEM", policyRow, &cobra.Command{
		Short: "Show the running server's chain of policies, with their states and counts",
		Long: `Show each module in the order in which it is asked. TUNNEL includes tunnel-any and relay.
For a module in monitor mode, the counts are what it would have done.

States: active; stale (a change was refused, and the former version runs); failed (it
cannot run, so its on-failure applies); rejected (a bad new file, which takes no part);
absent (only other servers have it). PROBLEM also says how other servers differ.`,
		Example: `  postern policy ls
  postern policy ls -o json`,
	})
}

func policyRow(s policy.Status) []string {
	row := []string{s.Name, string(s.State), string(s.Mode), string(s.OnFailure), shortSum(s.SHA256)}
	a := s.Answers
	for _, n := range []uint64{a["pass"], a["direct"], a["tunnel"] + a["tunnel-any"] + a["relay"], a["deny"], a["unavailable"], s.Failures} {
		row = append(row, strconv.FormatUint(n, 10))
	}
	mean, problem := "", s.Problem
	if calls := s.Calls(); calls > 0 {
		mean = time.Duration(s.BusySeconds / float64(calls) * float64(time.Second)).Round(100 * time.Nanosecond).String()
	}
	if last := s.LastFailure; problem == "" && last != nil && last.Time.After(s.Loaded) {
		problem = fmt.Sprintf("%s ago %s", time.Since(last.Time).Round(time.Second), last.Cause)
	}
	problems := slices.Concat([]string{problem}, s.Differences)
	if s.Skipped > 0 {
		problems = append(problems, fmt.Sprintf("it missed %d requests in monitor mode", s.Skipped))
	}
	origin := string(s.Origin)
	if s.Version > 0 {
		origin += "/" + strconv.Itoa(s.Version)
	}
	return append(row, mean, origin, strings.TrimPrefix(strings.Join(problems, "; "), "; "))
}
