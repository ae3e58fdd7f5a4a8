package main

import (
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"go.yaml.in/yaml/v3"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/cases"
	"github.com/postern-project/postern/host/policy/sandbox"
)

func policyReplayCommand() *cobra.Command {
	var name, settingsFile string
	cmd := &cobra.Command{
		Use:   "replay FILE|oci://REF",
		Short: "Show which recent connections a policy would change, and how",
		Long: `Put the distinct requests that this server has seen since its start to a module, as if it
were enforced. It takes its name's place in the chain, with that name's options and settings,
and replaces a module of that name. It runs in this command: nothing on the server changes.`,
		Example: `  postern policy replay no-ssh.wasm
  postern policy replay allow-list.wasm --settings settings.yaml -o json`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			fetched, ownName, err := policy.Fetch(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			if name == "" {
				name = ownName
			}
			recent, err := callServer[policy.Recent](cmd, policy.RecentPath, policy.RecentRequest{Module: name})
			if err == nil && settingsFile != "" {
				recent.Settings, err = cases.ReadSettings(settingsFile)
			}
			if err != nil {
				return err
			}
			options := sandbox.Options{Timeout: recent.Timeout, MemoryLimit: recent.MemoryLimit, Settings: recent.Settings, Log: slog.New(slog.DiscardHandler)}
			defer useTempCache(&options)()
			module, err := sandbox.Load(cmd.Context(), fetched.Binary, options)
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			defer module.Close()
			replayed, err := recent.Replay(cmd.Context(), module)
			if err != nil {
				return err
			}
			warnOfGaps(cmd, recent)
			return printAs(cmd, replayed, printReplayed)
		},
	}
	cmd.Flags().StringVar(&name, "name", "", "The policy's name (default that of the file or the repository)")
	cmd.Flags().StringVar(&settingsFile, "settings", "", "YAML or JSON `file` with the module's settings")
	return addOutputFlag(cmd)
}

func warnOfGaps(cmd *cobra.Command, recent policy.Recent) {
	if len(recent.Requests) == 0 {
		warn(cmd, "this server has seen no connection since its start")
	}
	if recent.Dropped > 0 {
		warn(cmd, fmt.Sprintf("the record is full, and has dropped %d older requests", recent.Dropped))
	}
}

func printReplayed(w io.Writer, r policy.Replayed) error {
	var rows [][]string
	for _, c := range r.Changes {
		rows = append(rows, []string{
			c.Target, c.Object, strconv.FormatUint(c.Count, 10), time.Since(c.Last).Round(time.Second).String() + " ago",
			c.Before.Route, c.After.Route, c.After.Module, c.After.Reason,
		})
	}
	if len(rows) > 0 {
		if err := printTable(w, strings.Fields("TARGET OBJECT SEEN LAST NOW THEN BY REASON"), rows); err != nil {
			return err
		}
	}
	_, err := fmt.Fprintf(w, "%d of %d distinct requests would change.\n", len(r.Changes), r.Requests)
	return err
}

func policySuggestCommand() *cobra.Command {
	var withDenied bool
	cmd := &cobra.Command{
		Use:   "suggest",
		Short: "Print settings for the allow-list policy that admit just what this server has seen",
		Long: `Write a rule for each workload, name and address that this server has been asked for since
its start, with the ports that were asked. Pods are chosen by namespace and by the labels that
outlast a rollout. What the chain denies is left out. Read the rules before you enforce them.`,
		Example: `  postern policy suggest >settings.yaml
  postern policy replay allow-list.wasm --settings settings.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			recent, err := callServer[policy.Recent](cmd, policy.RecentPath, policy.RecentRequest{})
			if err != nil {
				return err
			}
			settings, leftOut, err := recent.Suggest(withDenied)
			if err != nil {
				return err
			}
			if warnOfGaps(cmd, recent); leftOut > 0 {
				warn(cmd, fmt.Sprintf("left out %d requests that the chain denies; --denied includes them", leftOut))
			}
			for _, rule := range settings.Rules {
				if len(rule.Namespaces) > 0 && len(rule.Labels) == 0 {
					warn(cmd, fmt.Sprintf("a pod in %s has no lasting label, so its rule admits the whole namespace on ports %v", rule.Namespaces[0], rule.Ports))
				}
			}
			return printAs(cmd, settings, func(w io.Writer, settings policy.AllowList) error {
				encoder := yaml.NewEncoder(w)
				encoder.SetIndent(2)
				return encoder.Encode(settings)
			})
		},
	}
	cmd.Flags().BoolVar(&withDenied, "denied", false, "Admit what the chain denies now, too")
	return addOutputFlag(cmd)
}
