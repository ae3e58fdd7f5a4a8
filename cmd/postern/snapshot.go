//go:build linux

package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/snapshot"
)

func init() { register(snapshotCommand) }

func snapshotCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "etcd-snapshot",
		Short: "Save, list, verify and delete snapshots of the embedded etcd",
		Long: `A snapshot and the server token are enough to rebuild a cluster.

These commands use the running server's snapshot settings, and flags override
them. All but save also work while the server is stopped, from the config file.
To restore, stop the server and run:

  postern server --cluster-reset --cluster-reset-restore-path SNAPSHOT`,
		Example: "  postern etcd-snapshot save --snapshot-compress\n  postern etcd-snapshot ls",
	}
	addSnapshotFlags(cmd)
	for _, sub := range []*cobra.Command{snapshotSaveCommand(), snapshotListCommand(), snapshotVerifyCommand(), snapshotDeleteCommand(), snapshotPruneCommand()} {
		cmd.AddCommand(addOutputFlag(sub))
	}
	return addClientFlags(cmd)
}

// addSnapshotFlags gives each key the short flag that k3s has, and a hidden one under its own name.
func addSnapshotFlags(cmd *cobra.Command) {
	flags := cmd.PersistentFlags()
	names := map[string]string{"etcd-snapshot-name": "name", "etcd-snapshot-dir": "dir", "etcd-snapshot-compress": "", "etcd-snapshot-retention": "", "etcd-s3": ""}
	for suffix := range strings.FieldsSeq(`endpoint endpoint-ca region bucket folder bucket-lookup-type proxy timeout retention
		access-key secret-key session-token skip-ssl-verify insecure`) {
		names["etcd-s3-"+suffix] = ""
	}
	for key, name := range names {
		if name == "" {
			name = strings.TrimPrefix(key, "etcd-")
		}
		config.AddKeyFlag(flags, name, key)
		config.AddKeyFlag(flags, key, key).Hidden = true
	}
	flags.Lookup("name").Usage = "Start of the snapshot's name (default on-demand)"
	config.AddKeyFlag(flags, "node-name", "node-name").Usage = "Server whose snapshots prune removes (default this one)"
}

// snapshotSettings merges the command's settings with those of the server, if one runs.
func snapshotSettings(cmd *cobra.Command) (snapshot.Settings, error) {
	cfg, err := clientConfig(cmd)
	if err != nil {
		return snapshot.Settings{}, err
	}
	settings := snapshot.SettingsOf(cfg)
	server, err := callServer[snapshot.Settings](cmd, snapshot.SettingsPath, struct{}{})
	// A server that waits for a lost quorum must not stand between the operator and the snapshots.
	_, starting := errors.AsType[admin.StartingError](err)
	if err == nil {
		settings = settings.Over(server)
	} else if !starting && !errors.Is(err, admin.ErrNotRunning) {
		return settings, err
	}
	if cfg.FromFlag("node-name") {
		settings.Node = cfg.NodeName
	}
	return settings.ByHand(), nil
}

// onArchive prints the files that act returns, also if it got only part of the way.
func onArchive(act func(*cobra.Command, *snapshot.Archive, []string) ([]snapshot.File, error), print func(*cobra.Command, []snapshot.File) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		archive, err := snapshotArchive(cmd)
		if err != nil {
			return err
		}
		files, err := act(cmd, archive, args)
		if err != nil && len(files) == 0 {
			return err
		}
		return errors.Join(print(cmd, files), err)
	}
}

func snapshotArchive(cmd *cobra.Command) (*snapshot.Archive, error) {
	settings, err := snapshotSettings(cmd)
	if err != nil {
		return nil, err
	}
	return snapshot.NewArchive(settings)
}

func printSnapshots(cmd *cobra.Command, files []snapshot.File) error {
	var rows [][]string
	for _, f := range files {
		rows = append(rows, []string{f.Name, f.Location, strconv.FormatInt(f.Size, 10), f.Created.Format(time.RFC3339)})
	}
	return printList(cmd, files, []string{"Name", "Location", "Size", "Created"}, rows)
}

func printSnapshotsAs(verb string) func(*cobra.Command, []snapshot.File) error {
	return func(cmd *cobra.Command, files []snapshot.File) error {
		if wantsJSON(cmd) {
			return printJSON(cmd.OutOrStdout(), files)
		}
		var text strings.Builder
		for _, f := range files {
			fmt.Fprintf(&text, "%s %s (%s)\n", verb, plaintext.Line(f.Location, 4096), humanize.IBytes(uint64(f.Size)))
		}
		if len(files) == 0 {
			fmt.Fprintf(&text, "%s nothing\n", verb)
		}
		_, err := fmt.Fprint(cmd.OutOrStdout(), text.String())
		return err
	}
}

func snapshotSaveCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "save",
		Short:   "Save a snapshot of the running server's etcd",
		Long:    "Save a snapshot, read it back, and with --s3 upload it. It is never pruned unasked.",
		Example: "  postern etcd-snapshot save --name before-upgrade --snapshot-compress",
		Args:    cobra.NoArgs,
		RunE:    saveSnapshot,
	}
}

func saveSnapshot(cmd *cobra.Command, _ []string) error {
	settings, err := snapshotSettings(cmd)
	if err != nil {
		return err
	}
	client, err := adminClient(cmd)
	if err != nil {
		return err
	}
	var saved []snapshot.File
	bar := newProgressBar(cmd.ErrOrStderr())
	err = admin.Watch(cmd.Context(), client, snapshot.SavePath, settings, func(event snapshot.Event) error {
		switch {
		case event.Progress != nil:
			bar.show(*event.Progress)
		case event.Saved != nil:
			saved = append(saved, *event.Saved)
		case event.Warning != "":
			cmd.PrintErrln("Warning:", event.Warning)
		}
		return nil
	})
	bar.clear()
	if err == nil && cmd.Context().Err() != nil {
		err = errors.New("the save was interrupted")
	}
	if len(saved) == 0 {
		return err
	}
	return errors.Join(printSnapshotsAs("Saved")(cmd, saved), err)
}

func snapshotListCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List snapshots, oldest first",
		Long:    "List the snapshots in this server's directory, and with --s3 every server's in the S3 folder. Sizes are in bytes.",
		Example: "  postern etcd-snapshot ls -o json",
		Args:    cobra.NoArgs,
		RunE: onArchive(func(cmd *cobra.Command, archive *snapshot.Archive, _ []string) ([]snapshot.File, error) {
			return archive.List(cmd.Context())
		}, printSnapshots),
	}
}

func snapshotDeleteCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "delete NAME...",
		Aliases: []string{"rm"},
		Short:   "Delete snapshots",
		Long:    "A name deletes the local file and, with --s3, the object. A location, as ls prints it, deletes that copy alone.",
		Example: "  postern etcd-snapshot delete on-demand-server-1-1767225600",
		Args:    cobra.MinimumNArgs(1),
		RunE: onArchive(func(cmd *cobra.Command, archive *snapshot.Archive, names []string) ([]snapshot.File, error) {
			return archive.Delete(cmd.Context(), names)
		}, printSnapshotsAs("Deleted")),
	}
}

func snapshotPruneCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "prune",
		Short:   "Delete this server's oldest snapshots of one name",
		Long:    "Keep the newest --snapshot-retention of this server's snapshots whose name starts with --name, and delete the rest.",
		Example: "  postern etcd-snapshot prune --name on-demand --snapshot-retention 3",
		Args:    cobra.NoArgs,
		RunE: onArchive(func(cmd *cobra.Command, archive *snapshot.Archive, _ []string) ([]snapshot.File, error) {
			return archive.Prune(cmd.Context())
		}, printSnapshotsAs("Deleted")),
	}
}

func snapshotVerifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "verify NAME|PATH...",
		Short:   "Check that snapshots can be restored",
		Long:    "Compare the checksum, read every page, and check that the server token decrypts the CA keys inside.\nIf it does not, name the token in the data directory that does, such as one from before a token rotate.",
		Example: "  postern etcd-snapshot verify /backup/on-demand-server-1-1767225600.zip --token-file /backup/token",
		Args:    cobra.MinimumNArgs(1),
		RunE:    verifySnapshots,
	}
	config.AddKeyFlag(cmd.Flags(), "token", "token").Usage = "Server token to try (default the one in the data directory)"
	config.AddKeyFlag(cmd.Flags(), "token-file", "token-file")
	return cmd
}

func verifySnapshots(cmd *cobra.Command, names []string) error {
	cfg, err := clientConfig(cmd)
	if err != nil {
		return err
	}
	dir := datadir.Dir(cfg.DataDir)
	secret, err := bootstrap.ServerToken(cfg, dir)
	if err != nil && (cfg.TokenFile != "" || !errors.Is(err, bootstrap.ErrNoToken)) {
		return err
	}
	if !cfg.FromFlag("token") && !cfg.FromFlag("token-file") {
		secret = bootstrap.PresentToken(dir, secret)
	}
	archive, err := snapshotArchive(cmd)
	if err != nil {
		return err
	}
	var (
		whole  []snapshot.Contents
		rows   [][]string
		faults error
	)
	bar := newProgressBar(cmd.ErrOrStderr())
	for _, name := range names {
		contents, err := archive.Verify(cmd.Context(), name, secret, bar.show)
		if bar.clear(); err != nil {
			faults = errors.Join(faults, snapshot.SuggestToken(err, dir))
			continue
		}
		result := "ok"
		if !contents.TokenChecked {
			result = "ok, but there was no token to try"
		}
		whole = append(whole, contents)
		rows = append(rows, []string{name, strconv.FormatInt(contents.Revision, 10), strconv.Itoa(contents.Keys), strconv.FormatInt(contents.Size, 10), result})
	}
	if len(whole) == 0 {
		return faults
	}
	return errors.Join(printList(cmd, whole, []string{"Name", "Revision", "Keys", "Size", "Result"}, rows), faults)
}
