//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/lastrun"
	"github.com/postern-project/postern/cmd/internal/support"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

func init() { register(supportCommand) }

func supportCommand() *cobra.Command {
	return addClientFlags(&cobra.Command{
		Use:   "support-bundle [FILE]",
		Short: "Write one archive of this host's status, configuration, routes and logs",
		Long: `Write a tar.gz for whoever helps you find a fault, on a server or an agent, running
or not. Tokens, keys and passwords are left out or hidden; names and addresses
are not. FILE must not exist, and - is standard output.`,
		Example: `  postern support-bundle
  postern support-bundle /tmp/shop-12.tar.gz`,
		Args: cobra.MaximumNArgs(1),
		RunE: writeSupportBundle,
	})
}

func writeSupportBundle(cmd *cobra.Command, args []string) error {
	o, err := supportOptions(cmd)
	if err != nil {
		return err
	}
	path := append(args, o.Name+".tar.gz")[0]
	if path == "-" {
		_, err := support.Write(cmd.Context(), cmd.OutOrStdout(), o)
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("%w; name a new file", err)
	}
	problems, err := support.Write(cmd.Context(), file, o)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(fmt.Errorf("write %s: %w", path, err), os.Remove(path))
	}
	for _, problem := range problems {
		warn(cmd, problem)
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), "Wrote", path)
	return err
}

func supportOptions(cmd *cobra.Command) (support.Options, error) {
	host, _ := os.Hostname()
	o := support.Options{
		Name:       "postern-support-" + host + time.Now().UTC().Format("-20060102-150405"),
		ConfigFile: cmp.Or(cmd.Flag("config").Value.String(), os.Getenv("POSTERN_CONFIG")),
	}
	// A fault in the configuration is a likely reason for a bundle.
	cfg, fault := clientConfig(cmd)
	if o.Config = cfg; fault != nil {
		var err error
		if cfg, err = config.Parse(config.RoleClient, "--data-dir="+cmp.Or(cmd.Flag("data-dir").Value.String(), os.Getenv("POSTERN_DATA_DIR"))); err != nil {
			return o, errors.Join(fault, err)
		}
		o.Parts = append(o.Parts, support.Part{Name: "config.json", Collect: func(context.Context, io.Writer) error { return fault }})
	}
	o.Dir = datadir.Dir(cfg.DataDir)
	if _, err := os.ReadDir(o.Dir.Path("logs")); errors.Is(err, os.ErrPermission) {
		return o, fmt.Errorf("%w; run this command as the user that postern runs as", err)
	}
	lines := []string{"version", "status --all", "certificate check"}
	if lastrun.LastStart(o.Dir).Role != config.RoleAgent {
		lines = append(lines, "routes", "connections", "policy ls", "node ls", "member ls")
	}
	for _, line := range lines {
		words := strings.Fields(line)
		// Each has a tree of its own, since they run side by side.
		root := rootCommand()
		if found, _, err := root.Find(words); err != nil {
			continue // this build lacks it
		} else if found.Flag("data-dir") != nil {
			words = append(words, "--data-dir="+cfg.DataDir)
		}
		o.Parts = append(o.Parts, support.Part{Name: words[0] + ".txt", Collect: func(ctx context.Context, w io.Writer) error {
			root.SetArgs(words)
			root.SetOut(w)
			root.SetErr(io.Discard)
			return root.ExecuteContext(ctx)
		}})
	}
	return o, nil
}
