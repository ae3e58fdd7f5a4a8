package main

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/cli"
	"github.com/postern-project/postern/host/health"
)

func allCommands(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			all = append(all, allCommands(sub)...)
		}
	}
	return all
}

var (
	invocation = regexp.MustCompile(`(?m)(?:^\s*(?:sudo )?|[|(&] ?)postern ((?:[^|>)#&'"\n]|'[^']*'|"[^"]*")*)`)
	shellWord  = regexp.MustCompile(`(?:[^\s'"]|'[^']*'|"[^"]*")+`)
)

func TestEveryCommandHasExamplesThatParse(t *testing.T) {
	for _, cmd := range allCommands(rootCommand()) {
		examples := invocation.FindAllStringSubmatch(strings.ReplaceAll(cmd.Example, "\\\n", " "), -1)
		if cmd.Short == "" || len(examples) == 0 {
			t.Errorf("%s needs a Short and an Example", cmd.CommandPath())
		}
		for _, example := range examples {
			found, args, err := rootCommand().Find(shellWord.FindAllString(example[1], -1))
			if err == nil {
				err = found.ParseFlags(args)
			}
			if err == nil {
				err = found.ValidateArgs(found.Flags().Args())
			}
			// A command may have subcommands and a job of its own, as connections has.
			if err != nil || reflect.ValueOf(found.RunE).Pointer() == reflect.ValueOf(cli.ChooseSubcommand).Pointer() {
				t.Errorf("the example %q does not run a command: %v", example[0], err)
			}
		}
	}
}

func TestALongFlagMayHaveOneDash(t *testing.T) {
	got := cli.WithDoubleDashes(rootCommand(), strings.Fields("config check -debug -token=x -t debug --kubelet-arg -node-ip=x -o json -- -debug"))
	if want := strings.Fields("config check --debug --token=x -t debug --kubelet-arg -node-ip=x -o json -- -debug"); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOutsideTextCannotDriveTheTerminal(t *testing.T) {
	const hostile = "a\x1b[2J\tb\n\u009b\u202ec"
	var table, encoded strings.Builder
	if err := printTable(&table, nil, [][]string{{hostile, ""}}); err != nil || table.String() != "a?[2J b ??c  -\n" {
		t.Errorf("the table is %q, %v", table.String(), err)
	}
	if err := printJSON(&encoded, hostile); err != nil || encoded.String() != `"a\u001b[2J\tb\n\u009b\u202ec"`+"\n" {
		t.Errorf("the JSON is %q, %v", encoded.String(), err)
	}
}

func TestStatusShortensHealthyItemsButListsEveryFault(t *testing.T) {
	items := append(slices.Repeat([]health.Item{{Name: "well", Healthy: true}}, 100), health.Item{Name: "lost"})
	report := health.Report{Phase: health.Running, Checks: []health.Result{{Name: "agents", Items: items}}}
	for all, want := range map[bool]int{false: healthyRows, true: 100} {
		var out strings.Builder
		if err := printStatus(&out, report, all); err != nil || strings.Count(out.String(), "well") != want || !strings.Contains(out.String(), "lost  FAILING") {
			t.Errorf("with all=%v: %v\n%s", all, err, out.String())
		}
	}
	if err := statusError(report); err == nil || err.Error() != "unhealthy: agents" {
		t.Errorf("got %v", err)
	}
}
