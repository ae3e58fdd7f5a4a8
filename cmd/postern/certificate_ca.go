//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/textfile"
)

const (
	maxCAFileSize   = 16 << 10
	maxProgressLine = 4 << 10
)

func certificateRotateCACommand() *cobra.Command {
	var order certificates.CAOrder
	var path string
	var status bool
	cmd := &cobra.Command{
		Use:   "rotate-ca",
		Short: "Replace every CA and the service-account key, while the cluster runs",
		Long: `The cluster first trusts new CAs beside the old, then reissues every certificate and token, and
then drops the old. Run it on one server. If it is cut short, run it again: it goes on from there.

Tunnels and pods keep running. At each step one server after another restarts etcd and its
Kubernetes programs, and each kubelet restarts twice in all, which ends any kubectl exec or logs -f.
Copies of the admin kubeconfig, and service-account tokens kept outside the cluster, stop working.`,
		Example: "  postern certificate rotate-ca\n  postern certificate rotate-ca --status\n  postern certificate rotate-ca --force",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			switch {
			case status:
				answer, err := callServer[certificates.CAStatus](cmd, certificates.CAStatusPath, struct{}{})
				if err != nil {
					return err
				}
				return printAs(cmd, answer, printCAStatus)
			case wantsJSON(cmd):
				return errors.New("-o json needs --status")
			case cmd.Flags().Changed("path"):
				if order.Given, err = readStagedCAs(path); err != nil {
					return err
				}
			}
			return rotateCA(cmd, order)
		},
	}
	cmd.Flags().BoolVar(&status, "status", false, "change nothing; show the stage, and the nodes that lack the new CAs")
	cmd.Flags().BoolVar(&order.Force, "force", false, "go on without the nodes that are offline or too old")
	cmd.Flags().StringVar(&path, "path", "", "directory whose tls/ holds your own new CAs, named as in server/tls; the rest are made")
	cmd.Flags().DurationVar(&order.Timeout, "timeout", 5*time.Minute, "longest wait for the nodes, at each step")
	cmd.Flags().DurationVar(&order.Grace, "grace", 3*time.Minute, "how long the old CAs stay trusted after all is reissued")
	return addOutputFlag(cmd)
}

func rotateCA(cmd *cobra.Command, order certificates.CAOrder) error {
	client, err := adminClient(cmd)
	if err != nil {
		return err
	}
	err = admin.Watch(cmd.Context(), client, certificates.RotateCAPath, order, func(line string) error {
		_, err := fmt.Fprintln(cmd.OutOrStdout(), plaintext.Line(line, maxProgressLine))
		return err
	})
	if err != nil {
		return err
	}
	if cmd.Context().Err() != nil {
		return errors.New("interrupted; the cluster works as it is, and the same command goes on from here")
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), "The CAs are rotated. Copy the admin kubeconfig again, and save a snapshot: an older one brings back the old CAs.")
	return err
}

func readStagedCAs(dir string) (pki.Bundle, error) {
	given := pki.Bundle{}
	for _, name := range pki.BundleFiles() {
		content, err := textfile.Read(filepath.Join(dir, "tls", name), maxCAFileSize)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		given[name] = content
	}
	if len(given) == 0 {
		return nil, fmt.Errorf("--path: %s holds no CA, such as server-ca.crt and server-ca.key", filepath.Join(dir, "tls"))
	}
	return given, nil
}

func printCAStatus(w io.Writer, status certificates.CAStatus) error {
	if _, err := fmt.Fprintf(w, "Stage: %s\nFinished rotations: %d\nNodes that lack the new CAs: %d\n", status.Stage, status.Rotations, len(status.Lagging)); err != nil || len(status.Lagging) == 0 {
		return err
	}
	var rows [][]string
	for _, node := range status.Lagging {
		rows = append(rows, []string{node.Name, node.Reason})
	}
	return printTable(w, []string{"NODE", "REASON"}, rows)
}
