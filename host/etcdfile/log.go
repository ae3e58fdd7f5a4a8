package etcdfile

import (
	"fmt"
	"math"
	"os"
	"path/filepath"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// NewestDatabase returns the member's database, or the one that the leader sent
// it if it stopped before putting that in place.
func NewestDatabase(dataDir string) string {
	path := DatabasePath(dataDir)
	marks, err := wal.ValidSnapshotEntries(zap.NewNop(), WALPath(dataDir))
	if err != nil || len(marks) == 0 {
		return path
	}
	index := marks[len(marks)-1].GetIndex()
	sent := filepath.Join(filepath.Dir(path), fmt.Sprintf("%016x.snap.db", index))
	if _, err := os.Stat(sent); err != nil {
		return path
	}
	if head, err := ReadHead(path); err == nil && head.Index >= index {
		return path
	}
	return sent
}

// CheckLog reads a member's log from its last snapshot on. It takes no lock.
func CheckLog(dataDir string) error {
	_, err := LoggedWrites(dataDir, math.MaxUint64)
	return err
}

// LoggedWrites returns the requests in a member's log after the given index,
// less those about its peers. It does not stop at the last one known to be
// committed: that mark is written lazily, so acknowledged writes lie beyond it.
func LoggedWrites(dataDir string, after uint64) (requests [][]byte, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the log cannot be read: %v", cause)
		}
	}()
	marks, err := wal.ValidSnapshotEntries(zap.NewNop(), WALPath(dataDir))
	if err != nil {
		return nil, err
	}
	if len(marks) == 0 || marks[len(marks)-1].GetIndex() > after {
		return nil, fmt.Errorf("the log does not reach back to the database's last entry, %d", after)
	}
	log, err := wal.OpenForRead(zap.NewNop(), WALPath(dataDir), marks[len(marks)-1])
	if err != nil {
		return nil, err
	}
	defer log.Close()
	_, _, entries, err := log.ReadAll()
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if entry.GetIndex() <= after || entry.GetType() != raftpb.EntryNormal || len(entry.Data) == 0 {
			continue
		}
		var r pb.InternalRaftRequest
		if err := proto.Unmarshal(entry.Data, &r); err != nil {
			return nil, fmt.Errorf("entry %d of the log: %w", entry.GetIndex(), err)
		}
		if r.ClusterMemberAttrSet == nil && r.ClusterVersionSet == nil && r.DowngradeInfoSet == nil {
			requests = append(requests, entry.Data)
		}
	}
	return requests, nil
}
