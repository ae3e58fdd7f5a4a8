package main

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/cli"
)

// groups orders the top-level commands in help.
var groups = []struct {
	title    string
	commands []string
}{
	{"Run:", []string{"server", "agent", "killall"}},
	{"Inspect:", []string{"status", "explain", "routes", "connections"}},
	{"Manage:", []string{"config", "policy", "node", "token", "certificate", "etcd-snapshot", "member"}},
}

var completionExamples = map[string]string{
	"bash":       "  source <(postern completion bash)",
	"zsh":        `  postern completion zsh > "${fpath[1]}/_postern"`,
	"fish":       "  postern completion fish > ~/.config/fish/completions/postern.fish",
	"powershell": "  postern completion powershell | Out-String | Invoke-Expression",
}

// finishUsage gives the whole tree its help groups, its completions, and one
// line with a cure for each slip in typing.
func finishUsage(root *cobra.Command) {
	for _, group := range groups {
		for _, cmd := range root.Commands() {
			if slices.Contains(group.commands, cmd.Name()) {
				if cmd.GroupID = group.title; !root.ContainsGroup(group.title) {
					root.AddGroup(&cobra.Group{ID: group.title, Title: group.title})
				}
			}
		}
	}
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "help":
			cmd.Example = "  postern help config check"
		case "completion":
			cmd.Example = completionExamples["bash"]
			for _, shell := range cmd.Commands() {
				shell.Example = completionExamples[shell.Name()]
			}
		}
	}
	cli.ExplainSlips(root)
}
