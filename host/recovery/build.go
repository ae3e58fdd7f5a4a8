package recovery

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"time"

	etcdutl "go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"

	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/etcdfile"
)

const (
	// logSpace is for etcd's log, which reserves two files of 64 MB, and for the database's first growth.
	logSpace = 160 << 20
	// maxRevision is the largest that a JSON number holds exactly. A damaged database may claim more.
	maxRevision = 1 << 53
)

// nextRevision is above any that a client can have seen. The known one is not
// enough: lost servers went further, and so did an earlier restore of the same
// snapshot elsewhere. No cluster writes a million times a second, so the clock
// in microseconds is ahead of them all, unless it is wrong.
func nextRevision(known int64, now time.Time) int64 {
	if clock := now.UnixMicro(); clock > known+1e6 {
		return clock
	}
	return known + 1e9
}

// build puts a cluster of one in the staging directory, with all history marked as compacted so that old watches end.
func (r *reset) build(ctx context.Context, database string) error {
	head, err := etcdfile.ReadHead(database)
	if err != nil {
		return err
	}
	known := head.Revision
	if live, err := etcdfile.ReadHead(etcdfile.DatabasePath(r.dir.Etcd())); err == nil && live.Revision < maxRevision {
		known = max(known, live.Revision)
	}
	r.log.Info("Building the new data", "directory", r.etcd(), "revision", head.Revision)
	if err := r.restore(ctx, database, r.etcd(), nextRevision(known, time.Now())-head.Revision); err != nil {
		return err
	}
	return r.member.Initialize(ctx, r.etcd())
}

// restore makes a data directory around a copy of database. Its cluster ID is
// new, so etcd refuses the former members, and it does not know their addresses.
func (r *reset) restore(ctx context.Context, database, dataDir string, bump int64) error {
	info, err := os.Stat(database)
	if err != nil {
		return err
	}
	if err := etcdfile.NeedSpace(r.root(), info.Size()+logSpace); err != nil {
		return err
	}
	return datastore.RunGuarded(ctx, r.log, func(log *zap.Logger) error {
		return etcdutl.NewV3(log).Restore(etcdutl.RestoreConfig{
			SnapshotPath: database, OutputDataDir: dataDir,
			Name: r.member.Name(), PeerURLs: []string{r.member.PeerURL()},
			InitialCluster: r.member.Name() + "=" + r.member.PeerURL(), InitialClusterToken: rand.Text(),
			RevisionBump: uint64(bump), MarkCompacted: bump > 0,
			SkipHashCheck: true, // done before anything was parsed
		})
	})
}

// replay makes a data directory whose database holds writes too. etcd's own
// ForceNewCluster would drop the last acknowledged ones, and dial the old peers.
func (r *reset) replay(ctx context.Context, database string, writes [][]byte, dataDir string) error {
	if err := r.restore(ctx, database, dataDir, 0); err != nil {
		return err
	}
	if err := datastore.RunGuarded(ctx, r.log, func(log *zap.Logger) error { return appendCommitted(log, etcdfile.WALPath(dataDir), writes) }); err != nil {
		return err
	}
	return r.member.Replay(ctx, dataDir)
}

func appendCommitted(logger *zap.Logger, walDir string, writes [][]byte) (err error) {
	snapshots, err := wal.ValidSnapshotEntries(logger, walDir)
	if err != nil {
		return err
	}
	log, err := wal.Open(logger, walDir, snapshots[len(snapshots)-1])
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, log.Close()) }()
	_, state, _, err := log.ReadAll()
	if err != nil {
		return err
	}
	entries := make([]*raftpb.Entry, len(writes))
	for i, write := range writes {
		state.Commit = new(state.GetCommit() + 1)
		entries[i] = &raftpb.Entry{Type: raftpb.EntryNormal.Enum(), Term: state.Term, Index: state.Commit, Data: write}
	}
	return log.Save(state, entries)
}
