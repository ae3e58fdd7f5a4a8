//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/datadir"
)

func init() { register(certificateCommand) }

func certificateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "certificate",
		Short:   "Check and renew this host's certificates, or replace the cluster's CAs",
		Example: "  postern certificate check\n  postern certificate rotate",
	}
	return addClientFlags(cmd, certificateCheckCommand(), certificateRotateCommand(), certificateRotateCACommand())
}

func certificateCheckCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "check",
		Short:   "List the certificates, and fail if one is expired, damaged or overdue",
		Long:    "List the certificates in the data directory, and fail if one is expired, damaged or overdue.\nNothing needs to be running.",
		Example: "  postern certificate check -o json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := clientConfig(cmd)
			if err != nil {
				return err
			}
			infos, err := certificates.List(datadir.Dir(cfg.DataDir))
			if err != nil {
				return err
			}
			if len(infos) == 0 {
				return fmt.Errorf("there are no certificates in %s; set --data-dir to that of a server or an agent", cfg.DataDir)
			}
			var rows [][]string
			faults := 0
			for _, info := range infos {
				expires := ""
				if !info.Expires.IsZero() {
					expires = info.Expires.Format(time.RFC3339)
				}
				if info.Problem != "" {
					faults++
				}
				rows = append(rows, []string{strings.TrimPrefix(info.File, cfg.DataDir+"/"), info.Subject, expires, cmp.Or(info.Problem, "ok")})
			}
			if err := printList(cmd, infos, []string{"FILE", "SUBJECT", "EXPIRES", "STATE"}, rows); err != nil || faults == 0 {
				return err
			}
			return fmt.Errorf("%d of %d certificates need care; starting Postern, or postern certificate rotate, renews all but the CAs, which take postern certificate rotate-ca", faults, len(infos))
		},
	}
	return addOutputFlag(cmd)
}

func certificateRotateCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "rotate",
		Short:   "Renew the running server's or agent's certificates now",
		Long:    "Renew the running server's or agent's certificates now. Nothing restarts, and the keys and the CAs stay.",
		Example: "  postern certificate rotate",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			names, err := callServer[[]string](cmd, certificates.RotatePath, struct{}{})
			if errors.Is(err, admin.ErrNotRunning) {
				return fmt.Errorf("%w (a start renews each certificate that is due)", err)
			}
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Renewed %d certificates: %s\n", len(names), strings.Join(names, ", "))
			return err
		},
	}
}
