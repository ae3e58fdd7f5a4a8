// Package recovery turns a stopped server into a cluster of one, with its own
// data or with a snapshot's. It builds and checks the new data beside the live
// data, and only then swaps the two, in steps that the next start can finish.
package recovery

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/etcdfile"
	"github.com/postern-project/postern/host/snapshot"
)

// Run must be called at each start of a server, with the data directory locked
// and before anything reads it. It finishes an interrupted reset, then does
// the one that cfg asks for. If done, the server must exit.
func Run(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger, report etcdfile.Reporter) (done bool, err error) {
	s := staging{dir: dir, log: log}
	if err := s.resume(); err != nil {
		return false, err
	}
	if !cfg.ClusterReset {
		return false, os.RemoveAll(doneMarker(dir))
	}
	if _, err := os.Stat(doneMarker(dir)); err == nil && !cfg.FromFlag("cluster-reset") {
		log.Warn("The cluster has already been reset, so cluster-reset in the configuration is ignored; remove it. To reset again, give --cluster-reset as a flag")
		return false, nil
	}
	r := reset{staging: s, cfg: cfg, report: report}
	if err := r.prepare(ctx); err != nil {
		return true, errors.Join(fmt.Errorf("%w; the server's data is unchanged", err), s.discard())
	}
	return true, s.commit()
}

// doneMarker exists from a reset until the first start whose configuration asks for none.
func doneMarker(dir datadir.Dir) string { return filepath.Join(dir.DB(), "reset-done") }

// reset is one attempt to build new data in the staging directory.
type reset struct {
	staging
	cfg    *config.Config
	report etcdfile.Reporter
	member *datastore.OfflineMember
}

func (r *reset) prepare(ctx context.Context) error {
	restoring := r.cfg.ClusterResetRestorePath != ""
	if _, err := os.Stat(etcdfile.DatabasePath(r.dir.Etcd())); !restoring && err != nil {
		return fmt.Errorf("there is no etcd data in %s to keep; check data-dir, or name a snapshot with --cluster-reset-restore-path", r.dir.Etcd())
	}
	secret, err := bootstrap.ServerToken(r.cfg, r.dir)
	if err != nil {
		return err
	}
	if r.member, err = datastore.NewOfflineMember(r.cfg, r.dir, r.log); err != nil {
		return err
	}
	if err := os.MkdirAll(r.scratch(), 0o700); err != nil {
		return err
	}
	source, what := r.liveDatabase, "the data in "+r.dir.Etcd()
	if restoring {
		source, what = r.snapshotDatabase, "snapshot "+r.cfg.ClusterResetRestorePath
	}
	database, err := source(ctx)
	if err != nil {
		return err
	}
	sealed, err := snapshot.SealedIdentity(database)
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	identity, err := snapshot.OpenIdentity(database, bootstrap.TokenFor(r.dir, sealed, secret))
	if err != nil {
		return fmt.Errorf("%s: %w", what, snapshot.SuggestToken(err, r.dir))
	}
	r.log.Info("The data is whole, and the token decrypts its CA keys")
	if err := identity.Write(r.identity(), 0); err != nil {
		return err
	}
	if err := r.build(ctx, database); err != nil {
		return fmt.Errorf("build a cluster from %s: %w", what, err)
	}
	return os.RemoveAll(r.scratch())
}

func (r *reset) snapshotDatabase(ctx context.Context) (string, error) {
	r.log.Info("Reading the snapshot", "snapshot", r.cfg.ClusterResetRestorePath)
	archive, err := snapshot.NewArchive(snapshot.SettingsOf(r.cfg))
	if err != nil {
		return "", err
	}
	return archive.Open(ctx, r.cfg.ClusterResetRestorePath, r.scratch(), r.report)
}

// liveDatabase returns a database with every write that the live member has logged.
func (r *reset) liveDatabase(ctx context.Context) (string, error) {
	r.log.Info("Reading this server's data", "directory", r.dir.Etcd())
	if datastore.Incomplete(r.dir.Etcd()) {
		return "", errors.New("this server never finished joining, and may hold only part of the data; reset another server, or restore a snapshot")
	}
	database := etcdfile.NewestDatabase(r.dir.Etcd())
	var head etcdfile.Head
	_, err := etcdfile.Walk(database)
	if err == nil {
		head, err = etcdfile.ReadHead(database)
	}
	if etcdfile.IsDamage(err) {
		return "", fmt.Errorf("%s is damaged: %w; reset another server, or restore a snapshot with --cluster-reset-restore-path", database, err)
	}
	var writes [][]byte
	if err == nil {
		writes, err = etcdfile.LoggedWrites(r.dir.Etcd(), head.Index)
	}
	if etcdfile.IsDamage(err) {
		// The database alone is still hours newer than a snapshot.
		r.log.Warn("The log of etcd is damaged, so the last writes before this server stopped may be missing", "cause", err)
	} else if err != nil {
		return "", fmt.Errorf("read the data in %s: %w; check that no other program has it open, and try again", r.dir.Etcd(), err)
	}
	if len(writes) == 0 {
		return database, nil
	}
	r.log.Info("Applying the writes that are only in the log", "entries", len(writes))
	replay := filepath.Join(r.scratch(), "replay")
	if err := r.replay(ctx, database, writes, replay); err != nil {
		return "", fmt.Errorf("apply the log: %w", err)
	}
	return etcdfile.DatabasePath(replay), nil
}
