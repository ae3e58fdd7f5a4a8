package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/images"
	"github.com/postern-project/postern/host/plaintext"
)

func init() { register(configCommand) }

func configCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "config",
		Short:   "Work with config files",
		Example: "  postern config check /etc/postern/config.yaml",
	}
	cmd.AddCommand(configCheckCommand())
	return cmd
}

func configCheckCommand() *cobra.Command {
	var role string
	cmd := &cobra.Command{
		Use:   "check [FILE]",
		Short: "Check a server's or an agent's configuration, and show where each value comes from",
		Long: `Read the file, its drop-ins, the POSTERN_* variables and any flag of postern server,
as a start would, and print each key that is set with its source. Secrets are hidden.
Each policy is loaded with its settings, and fetched if it has a source. The endpoints in
private-registry are listed in the order in which they are tried. Nothing is started or
changed. The exit status is 1 if a start or a policy would be refused.`,
		Example: `  postern config check
  postern config check --role agent agent.yaml
  postern config check --config server.yaml --egress-selector-mode pod -o json`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if role != "" && role != string(config.RoleServer) && role != string(config.RoleAgent) {
				return fmt.Errorf("--role: %q is not one of server, agent", role)
			}
			if len(args) == 1 {
				if cmd.Flags().Changed("config") {
					return errors.New("name the file once: as the argument, or with --config")
				}
				if err := cmd.Flags().Set("config", args[0]); err != nil {
					return err
				}
			}
			cfg, err := config.Check(cmd.Flags(), config.Role(role))
			if err != nil {
				return err
			}
			warnings, err := checkEtcdArgs(cfg)
			if err != nil {
				return err
			}
			cfg.Warnings = append(cfg.Warnings, warnings...)
			return printConfig(cmd, cfg)
		},
	}
	cmd.Flags().StringVar(&role, "role", "", "Check as a server or an agent (default agent if the server key is set and no key of a server is)")
	addOutputFlag(cmd)
	serverFlags := pflag.NewFlagSet("", pflag.ContinueOnError)
	config.AddFlags(serverFlags, config.RoleServer)
	serverFlags.VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden = flag.Name != "config"; flag.Shorthand == "o" {
			flag.Shorthand = ""
		}
		cmd.Flags().AddFlag(flag)
	})
	return cmd
}

// checkedConfig is what config check -o json prints.
type checkedConfig struct {
	Role       config.Role      `json:"role"`
	Files      []string         `json:"files"`
	Settings   []config.Setting `json:"settings"`
	Policies   []checkedPolicy  `json:"policies"`
	Warnings   []string         `json:"warnings"`
	Registries []images.Source  `json:"registries,omitempty"`
}

func printConfig(cmd *cobra.Command, cfg *config.Config) error {
	policies, err := checkPolicies(cmd, cfg)
	if err != nil {
		return err
	}
	registries, warnings, err := images.Check(cfg)
	if err != nil {
		return err
	}
	cfg.Warnings = append(cfg.Warnings, warnings...)
	checked := checkedConfig{cfg.Role, append([]string{}, cfg.Files()...), cfg.Settings(), policies, append([]string{}, cfg.Warnings...), registries}
	for _, warning := range cfg.Warnings {
		warn(cmd, warning)
	}
	return printAs(cmd, checked, printChecked)
}

func printChecked(w io.Writer, c checkedConfig) error {
	var rows [][]string
	for _, s := range c.Settings {
		for _, text := range s.Values {
			rows = append(rows, []string{s.Key, text, s.Source})
		}
	}
	for _, p := range c.Policies {
		rows = append(rows, []string{"policies." + p.Name, fmt.Sprintf("%s, on-failure %s, timeout %s", p.Mode, p.OnFailure, p.Timeout), string(p.Origin)})
	}
	for _, s := range c.Registries {
		rows = append(rows, []string{"images of " + s.Registry, strings.Join(append([]string{s.URL}, s.Settings...), ", "), s.At})
	}
	if len(rows) > 0 {
		if err := printTable(w, []string{"KEY", "VALUE", "SOURCE"}, rows); err != nil {
			return err
		}
	}
	read := "found no config file"
	if len(c.Files) > 0 {
		read = "read " + strings.Join(c.Files, ", ")
	}
	_, err := fmt.Fprintf(w, "The %s configuration is valid (%s).\n", c.Role, plaintext.Line(read, maxCellSize))
	return err
}
