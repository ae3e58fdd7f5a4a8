package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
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

const inspectDuration = 300 * time.Millisecond

// limitFlags are a server's options for a module, for the commands that run one themselves.
type limitFlags struct {
	timeout time.Duration
	memory  string
}

func (f *limitFlags) add(cmd *cobra.Command) {
	defaults := config.DefaultPolicy()
	cmd.Flags().DurationVar(&f.timeout, "timeout", defaults.Timeout, "Time allowed for each decision")
	cmd.Flags().StringVar(&f.memory, "memory-limit", sandbox.FormatSize(defaults.MemoryLimit), "Memory allowed for the module")
	cmd.ValidArgsFunction = cobra.FixedCompletions([]string{"wasm", "yaml", "yml"}, cobra.ShellCompDirectiveFilterFileExt)
}

func (f *limitFlags) options(cmd *cobra.Command) (sandbox.Options, error) {
	memory, err := config.ParseSize(f.memory)
	switch {
	case err != nil:
		err = fmt.Errorf("--memory-limit: %w", err)
	case f.timeout <= 0:
		err = errors.New("--timeout must be above zero, such as 100ms")
	}
	log := slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelDebug}))
	return sandbox.Options{Timeout: f.timeout, MemoryLimit: memory, Log: log}, err
}

// useTempCache spares compiling the module more than once. Without a folder, there is no cache.
func useTempCache(options *sandbox.Options) (remove func()) {
	options.CacheDir, _ = os.MkdirTemp("", "postern-policy-")
	return func() { _ = os.RemoveAll(options.CacheDir) }
}

func readModule(path string) ([]byte, sandbox.Info, error) {
	binary, err := policy.ReadFile(path)
	var info sandbox.Info
	if err == nil {
		info, err = sandbox.Describe(binary)
	}
	if err != nil {
		return nil, info, fmt.Errorf("%s: %w", path, err)
	}
	return binary, info, nil
}

func policyTestCommand() *cobra.Command {
	var limits limitFlags
	cmd := &cobra.Command{
		Use:   "test MODULE CASES.yaml...",
		Short: "Run test cases through a compiled policy, without a cluster",
		Long: `Run each case in the runtime that a server uses. The exit status is 1 on a mismatch.

  settings: {ports: [22]}          # for all cases; a case may have its own
  cases:
    - name: ssh is denied
      request: {ip: 10.42.1.7, port: 22, kind: pod, pod: {namespace: default, name: web}}
      expect: {action: deny, reason: port 22}

A request takes host, asked-port, ip, port, kind, in-cluster-cidr, cidr-node, node, pod,
service, server-is-node, mode and time. An expect takes action, reason (a part of it), node,
selector and fallback; or refusal alone, a part of the words that refuse the settings.`,
		Example: "  postern policy test no-ssh.wasm cases.yaml",
		Args:    cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			options, err := limits.options(cmd)
			if err != nil {
				return err
			}
			results, err := runCases(cmd.Context(), args[0], args[1:], options)
			if err != nil {
				return err
			}
			err = printAs(cmd, results, printResults)
			if failed := countFailed(results); failed > 0 {
				return fmt.Errorf("%d of %d cases failed", failed, len(results))
			}
			return err
		},
	}
	limits.add(cmd)
	return addOutputFlag(cmd)
}

func runCases(ctx context.Context, module string, files []string, options sandbox.Options) ([]cases.Result, error) {
	binary, _, err := readModule(module)
	if err != nil {
		return nil, err
	}
	var all []cases.Case
	for _, file := range files {
		read, err := cases.Read(file)
		if err != nil {
			return nil, err
		}
		all = append(all, read...)
	}
	defer useTempCache(&options)()
	results, err := cases.Run(ctx, binary, options, all)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", module, err)
	}
	return results, nil
}

func countFailed(results []cases.Result) (failed int) {
	for _, r := range results {
		if !r.Passed {
			failed++
		}
	}
	return failed
}

func printResults(w io.Writer, results []cases.Result) error {
	var text strings.Builder
	safe := func(s string) string { return plaintext.Line(s, maxCellSize) }
	for _, r := range results {
		if r.Passed {
			fmt.Fprintf(&text, "ok    %s\n", safe(r.Name))
		} else {
			fmt.Fprintf(&text, "FAIL  %s (%s)\n        want %s\n        got  %s\n", safe(r.Name), safe(r.Place), safe(r.Want), safe(r.Got))
		}
	}
	fmt.Fprintf(&text, "%d of %d cases passed\n", len(results)-countFailed(results), len(results))
	_, err := io.WriteString(w, text.String())
	return err
}

// inspection lacks the call if the module could not be run.
type inspection struct {
	sandbox.Info
	LoadSeconds float64       `json:"loadSeconds,omitempty"`
	Answer      string        `json:"answer,omitempty"`
	Call        *cases.Timing `json:"call,omitempty"`
}

func policyInspectCommand() *cobra.Command {
	var limits limitFlags
	var settingsFile string
	cmd := &cobra.Command{
		Use:   "inspect MODULE",
		Short: "Show a compiled policy's ABI version, hash, imports and time per call",
		Long: `Check a module as a server would, and time it on a request for a pod with ten labels.
The exit status is 1 if a server would not run it with these settings.`,
		Example: `  postern policy inspect no-ssh.wasm
  postern policy inspect allow-list.wasm --settings settings.yaml -o json`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			options, err := limits.options(cmd)
			if err == nil && settingsFile != "" {
				options.Settings, err = cases.ReadSettings(settingsFile)
			}
			if err != nil {
				return err
			}
			binary, info, err := readModule(args[0])
			if err != nil {
				return err
			}
			report := inspection{Info: info}
			if err = report.measure(cmd.Context(), binary, options); errors.Is(err, sandbox.ErrSettings) && settingsFile == "" {
				err = fmt.Errorf("%w; give it some with --settings", err)
			}
			if err != nil {
				err = fmt.Errorf("%s: %w", args[0], err)
			}
			return errors.Join(printList(cmd, report, nil, report.rows()), err)
		},
	}
	cmd.Flags().StringVar(&settingsFile, "settings", "", "YAML or JSON `file` with the module's settings")
	limits.add(cmd)
	return addOutputFlag(cmd)
}

func (i *inspection) measure(ctx context.Context, binary []byte, options sandbox.Options) error {
	defer useTempCache(&options)()
	start := time.Now()
	module, err := sandbox.Load(ctx, binary, options)
	if err != nil {
		return err
	}
	defer module.Close()
	i.LoadSeconds = time.Since(start).Seconds()
	request := cases.Typical().AppendWire(nil)
	var answer sandbox.Answer
	timing, err := cases.Measure(inspectDuration, func() (err error) {
		answer, err = module.Decide(request, options.Timeout)
		return err
	})
	if err == nil {
		i.Answer, i.Call = answer.String(), &timing
	}
	return err
}

func (i *inspection) rows() [][]string {
	rows := [][]string{
		{"ABI version", strconv.Itoa(i.ABI)},
		{"SHA-256", i.SHA256},
		{"Size", fmt.Sprintf("%d bytes", i.Size)},
		{"Compile cost", fmt.Sprintf("%.0f%% of the limit", 100*i.CompileCost)},
	}
	if i.Call != nil {
		rows = append(rows,
			[]string{"Time to load", fmt.Sprintf("%.2f s", i.LoadSeconds)},
			[]string{"Time per call", fmt.Sprintf("%.1f µs on average, %.1f µs at p99, over %d calls", i.Call.Mean, i.Call.P99, i.Call.Calls)},
			[]string{"Its answer", i.Answer})
	}
	if len(i.Imports) == 0 {
		return append(rows, []string{"Imports", "none"})
	}
	for _, name := range i.Imports {
		rows = append(rows, []string{"Import", name})
	}
	return rows
}
