//go:build linux

package main

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/postern-project/postern/host/config"
)

const commandLineBaseline = "testdata/released-command-line.txt"

var recordBaseline = flag.Bool("record", false, "rewrite "+commandLineBaseline)

func TestCommandLineKeepsWhatWasReleased(t *testing.T) {
	current := commandLineFacts("postern", rootCommand())
	if *recordBaseline {
		if err := os.WriteFile(commandLineBaseline, []byte(strings.Join(current, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	released, err := os.ReadFile(commandLineBaseline)
	if err != nil {
		t.Fatal(err)
	}
	for fact := range strings.SplitSeq(strings.TrimSpace(string(released)), "\n") {
		if !slices.Contains(current, fact) {
			t.Errorf("the release had this, and scripts may use it: %s", fact)
		}
	}
}

// commandLineFacts has a line for each thing that a script may rely on, so that an addition changes no line.
func commandLineFacts(path string, cmd *cobra.Command) []string {
	facts := []string{path}
	for _, alias := range cmd.Aliases {
		facts = append(facts, path+" is also called "+alias)
	}
	describe := func(f *pflag.Flag) {
		name := path + " --" + f.Name
		if f.NoOptDefVal == "" {
			facts = append(facts, name+" VALUE")
		} else {
			facts = append(facts, name)
		}
		if f.Shorthand != "" {
			facts = append(facts, name+" is also -"+f.Shorthand)
		}
		for _, choice := range config.Choices(f) {
			facts = append(facts, name+"="+choice)
		}
	}
	cmd.LocalFlags().VisitAll(describe)
	cmd.InheritedFlags().VisitAll(describe)
	for _, sub := range cmd.Commands() {
		facts = append(facts, commandLineFacts(path+" "+sub.Name(), sub)...)
	}
	return facts
}
