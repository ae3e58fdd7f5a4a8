package main

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/cases"
	"github.com/postern-project/postern/host/policy/sandbox"
)

func policyInstallCommand() *cobra.Command {
	var name, signature string
	cmd := &cobra.Command{
		Use:   "install FILE|oci://REF",
		Short: "Store a policy in the cluster, where every server runs it",
		Long: `Check a module on this server, store it in the datastore, and wait until every server has
acted on it. It takes the place of a file or a source of the same name.

Options that are given here outrank those under policies in a server's config file. They
carry over to the next install of that name; an empty value, as in --mode=, drops one.

With policy-keys set, a reference needs a signature from cosign sign. A file needs one from
cosign sign-blob, in FILE.sigstore.json, FILE.bundle or FILE.sig, or named with --signature.`,
		Example: `  postern policy install no-ssh.wasm --mode monitor
  postern policy install oci://registry.example.com/policies/no-ssh:v1 --mode enforce
  postern policy install allow-list.wasm --settings settings.yaml`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			var in policy.InstallRequest
			if in.Options, err = installOptions(cmd); err != nil {
				return err
			}
			if in.Artifact, in.Name, err = policy.Fetch(cmd.Context(), args[0]); err != nil {
				return err
			}
			if signature != "" {
				if err := in.Artifact.AddSignature(signature); err != nil {
					return fmt.Errorf("--signature: %w", err)
				}
			}
			if cmd.Flags().Changed("name") {
				in.Name = name
			}
			return changePolicy(cmd, policy.InstallPath, in)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&name, "name", "", "The policy's name (default that of the file or the repository)")
	flags.StringVar(&signature, "signature", "", "A `file` that cosign sign-blob wrote")
	flags.String("mode", "", "enforce or monitor")
	flags.String("on-failure", "", "deny or pass")
	flags.String("timeout", "", "Time allowed for each decision")
	flags.String("memory-limit", "", "Memory allowed for each instance")
	flags.String("existing", "", "keep open connections, or close those that it denies")
	flags.String("settings", "", "YAML or JSON `file` with the module's settings")
	return addOutputFlag(cmd)
}

func installOptions(cmd *cobra.Command) (map[string]string, error) {
	options := map[string]string{}
	for _, name := range policy.InstallOptions() {
		if !cmd.Flags().Changed(name) {
			continue
		}
		var err error
		switch text := cmd.Flag(name).Value.String(); {
		case text == "":
			options[name] = ""
		case name == "settings":
			var settings []byte
			if settings, err = cases.ReadSettings(text); err == nil && settings == nil {
				// As after a redirection of a command that failed.
				err = fmt.Errorf("%s is empty; for no settings, write {} in it", text)
			}
			options[name] = string(settings)
		default:
			options[name], err = text, new(config.Policy).Set(name, text)
		}
		if err != nil {
			return nil, fmt.Errorf("--%s: %w", name, err)
		}
	}
	return options, nil
}

func policyRollbackCommand() *cobra.Command {
	var in policy.RollbackRequest
	cmd := &cobra.Command{
		Use:   "rollback NAME",
		Short: "Bring back an earlier version of an installed policy, on every server",
		Long: `Bring back the module and the options of the version before the one in force, as a new
version. A second rollback undoes the first; use --to to go further back. It undoes policy rm too.`,
		Example: `  postern policy rollback no-ssh
  postern policy rollback no-ssh --to 3`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("to") && in.To < 1 {
				return errors.New("--to takes a version from postern policy history")
			}
			in.Name = args[0]
			return changePolicy(cmd, policy.RollbackPath, in)
		},
	}
	cmd.Flags().IntVar(&in.To, "to", 0, "The `version` to bring back")
	return addOutputFlag(cmd)
}

func policyRemoveCommand() *cobra.Command {
	var in policy.RemoveRequest
	cmd := &cobra.Command{
		Use:     "rm NAME",
		Aliases: []string{"remove", "delete"},
		Short:   "Remove an installed policy from every server",
		Long: `Take an installed module out of the chain. A server that has a file or a source of the same
name goes back to that. The history stays, so policy rollback undoes this.`,
		Example: "  postern policy rm no-ssh",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			in.Name = args[0]
			return changePolicy(cmd, policy.RemovePath, in)
		},
	}
	cmd.Flags().BoolVar(&in.Purge, "purge", false, "Delete its history too")
	return addOutputFlag(cmd)
}

func changePolicy[In policy.InstallRequest | policy.RollbackRequest | policy.RemoveRequest](cmd *cobra.Command, path string, in In) error {
	rollout, err := callServer[policy.Rollout](cmd, path, in)
	if err != nil {
		return err
	}
	err = printAs(cmd, rollout, printRollout)
	if slices.ContainsFunc(rollout.Servers, func(s policy.ServerRollout) bool { return !s.Answered || s.Problem != "" }) {
		return errors.New("the change is stored, but is not in force on every server; see postern policy ls, or undo it with postern policy rollback or rm")
	}
	return err
}

func printRollout(w io.Writer, r policy.Rollout) error {
	text := fmt.Sprintf("Installed %s as version %d", r.Name, r.Version.Version)
	switch {
	case r.Removed:
		text = "Removed " + r.Name
	case r.Unchanged:
		text = fmt.Sprintf("%s is unchanged, at version %d", r.Name, r.Version.Version)
	case r.RollbackTo > 0:
		text = fmt.Sprintf("Rolled %s back to version %d, as version %d", r.Name, r.RollbackTo, r.Version.Version)
	}
	if !r.Removed {
		text += " (" + strings.TrimSpace("sha256 "+shortSum(r.SHA256)+" "+optionsText(r.Options)) + ")"
	}
	var rows [][]string
	for _, s := range r.Servers {
		result := "in force"
		switch {
		case !s.Answered:
			result = "no answer; it is busy, cut off, or too old to run installed modules"
		case s.Problem != "":
			result = "refused: " + s.Problem
		}
		rows = append(rows, []string{s.Server, result})
	}
	fmt.Fprintln(w, plaintext.Line(text, maxCellSize))
	return printTable(w, []string{"SERVER", "CHANGE"}, rows)
}

func shortSum(sum string) string { return sum[:min(len(sum), 12)] }

func optionsText(options map[string]string) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(options)) {
		parts = append(parts, name+"="+options[name])
	}
	return strings.Join(parts, ",")
}

func policyHistoryCommand() *cobra.Command {
	return addOutputFlag(&cobra.Command{
		Use:   "history [NAME]",
		Short: "List the last ten versions of each installed policy",
		Example: `  postern policy history
  postern policy history no-ssh -o json`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			versions, err := callServer[[]policy.Version](cmd, policy.HistoryPath, policy.HistoryRequest{Name: strings.Join(args, "")})
			if err != nil {
				return err
			}
			var rows [][]string
			for _, v := range versions {
				change, current := "install", ""
				if v.Removed {
					change = "remove"
				} else if v.RollbackTo > 0 {
					change = "rollback to " + strconv.Itoa(v.RollbackTo)
				}
				if v.Current {
					current = "yes"
				}
				rows = append(rows, []string{v.Name, strconv.Itoa(v.Version), current, change, v.Time.Format(time.RFC3339), v.Server, shortSum(v.SHA256), optionsText(v.Options), v.From})
			}
			return printList(cmd, versions, strings.Fields("NAME VERSION CURRENT CHANGE TIME SERVER SHA256 OPTIONS FROM"), rows)
		},
	})
}

func policyPushCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "push FILE oci://REF",
		Short: "Upload a compiled policy to a registry",
		Long: `Check a module, upload it, and print its reference by digest. Sign that with cosign sign.
Logins come from docker login or cosign login. A registry on loopback is reached without TLS,
as is one that is written oci+http://.`,
		Example: "  postern policy push no-ssh.wasm oci://registry.example.com/policies/no-ssh:v1",
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			to, err := config.ParsePolicySource(args[1])
			if err != nil {
				return err
			}
			binary, _, err := readModule(args[0])
			if err != nil {
				return err
			}
			// Its settings and its memory-limit are for the server to give.
			options := sandbox.Options{MemoryLimit: 1 << 30, Log: slog.New(slog.DiscardHandler)}
			defer useTempCache(&options)()
			module, err := sandbox.Load(cmd.Context(), binary, options)
			if err == nil {
				module.Close()
			}
			if err == nil || errors.Is(err, sandbox.ErrSettings) {
				to, err = policy.Push(cmd.Context(), binary, to)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), to)
			return err
		},
	}
}
