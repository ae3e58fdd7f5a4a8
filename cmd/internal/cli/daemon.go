package cli

import (
	"context"
	"io"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/cmd/internal/lastrun"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/logging"
)

// A Daemon holds a data directory until it is stopped.
type Daemon struct {
	Role config.Role
	// Check may refuse the configuration before anything is written. It may be nil.
	Check func(*config.Config) error
	Run   func(context.Context, *config.Config, datadir.Dir, *slog.Logger) error
}

// Command gives cmd the role's flags, and has it run the daemon.
func (d Daemon) Command(cmd *cobra.Command) *cobra.Command {
	cmd.Args = cobra.NoArgs
	config.AddFlags(cmd.Flags(), d.Role)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := config.Load(cmd.Flags(), d.Role)
		if err == nil && d.Check != nil {
			err = d.Check(cfg)
		}
		if err != nil {
			return err
		}
		lock, err := datadir.Open(cfg.DataDir)
		if err != nil {
			return err
		}
		defer lock.Close()
		if err := cfg.RecordFirstStart(); err != nil {
			return err
		}
		file := lastrun.Record(cfg, lock.Dir)
		log := logging.New(io.MultiWriter(file, cmd.ErrOrStderr()), cfg.LogFormat, cfg.Debug)
		logging.Capture(log)
		if err = d.Run(cmd.Context(), cfg, lock.Dir, log); err != nil {
			logging.New(file, cfg.LogFormat, false).Error("Exiting", "error", err)
		}
		return err
	}
	return cmd
}
