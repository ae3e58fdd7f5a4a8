package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/postern-project/postern/host/config"
)

// ExplainSlips has the whole tree answer each slip in typing with one line and a cure, and complete its flags' values.
func ExplainSlips(root *cobra.Command) {
	root.SetFlagErrorFunc(explainFlagError)
	finishCommand(root)
}

func finishCommand(cmd *cobra.Command) {
	if cmd.HasSubCommands() && !cmd.Runnable() {
		// Left alone, cobra answers a mistyped subcommand with help and success.
		cmd.Args, cmd.RunE = cobra.ArbitraryArgs, ChooseSubcommand
	} else if check := cmd.Args; check != nil {
		cmd.Args = func(cmd *cobra.Command, args []string) error { return explainArgsError(cmd, args, check(cmd, args)) }
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if choices := config.Choices(flag); choices != nil {
			// This fails only if the command has a completion of its own.
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
		}
	})
	for _, sub := range cmd.Commands() {
		finishCommand(sub)
	}
}

// ChooseSubcommand runs a command that only groups others.
func ChooseSubcommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return cmd.Help()
	}
	var names []string
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() {
			names = append(names, sub.Name())
		}
	}
	cmd.SuggestionsMinimumDistance = 2
	if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
		return fmt.Errorf("unknown command %q; did you mean \"%s %s\"?", args[0], cmd.CommandPath(), near[0])
	}
	return fmt.Errorf("unknown command %q; %s takes %s", args[0], cmd.CommandPath(), strings.Join(names, ", "))
}

func explainArgsError(cmd *cobra.Command, args []string, err error) error {
	switch {
	case err == nil:
		return nil
	case !strings.HasPrefix(err.Error(), "unknown command"):
		return fmt.Errorf("%w; usage: %s", err, cmd.UseLine())
	case args[0] == "true" || args[0] == "false":
		return fmt.Errorf("join %q to its flag with =, as in --debug=%[1]s", args[0])
	}
	// The stray word is not repeated, since it may be a token that lost its flag.
	return fmt.Errorf("%s takes only flags; check for a missing -- or an unquoted blank, and see %[1]s --help", cmd.CommandPath())
}

func explainFlagError(cmd *cobra.Command, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	if words := cmd.Flags().Args(); cmd.HasSubCommands() && len(words) > 0 {
		return ChooseSubcommand(cmd, words)
	}
	name := unknown.GetSpecifiedName()
	if unknown.GetSpecifiedShortnames() != "" {
		return fmt.Errorf("unknown flag -%s; see %s --help", name, cmd.CommandPath())
	}
	if server, _, err := cmd.Root().Find([]string{"server"}); err == nil && cmd.Name() == "agent" && server.Flags().Lookup(name) != nil {
		return fmt.Errorf("unknown flag --%s: it is a server's, so give it to postern server", name)
	}
	var names []string
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { names = append(names, flag.Name) })
	if near, alike := config.Nearest(name, names); alike {
		return fmt.Errorf("unknown flag --%s; did you mean --%s?", name, near)
	}
	return fmt.Errorf("unknown flag --%s; see %s --help", name, cmd.CommandPath())
}

// WithDoubleDashes reads -debug as --debug, as k3s does. pflag would take it
// for -d ebug, and start a new cluster in that directory.
func WithDoubleDashes(root *cobra.Command, args []string) []string {
	cmd, _, err := root.Find(args)
	if err != nil {
		return args
	}
	args = slices.Clone(args)
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		name, _, hasValue := strings.Cut(strings.TrimLeft(args[i], "-"), "=")
		flag := cmd.Flag(name)
		if flag == nil || len(name) < 2 || args[i][0] != '-' {
			continue
		}
		args[i] = "--" + strings.TrimLeft(args[i], "-")
		if !hasValue && flag.NoOptDefVal == "" {
			i++
		}
	}
	return args
}
