//go:build linux

package recovery

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/datastore/storetest"
	"github.com/postern-project/postern/host/etcdfile"
	"github.com/postern-project/postern/host/snapshot"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, s *storetest.Server, args ...string) bool {
	t.Helper()
	done, err := Run(t.Context(), s.Config(t, args...), s.Dir, s.Log, nil)
	must(t, err)
	return done
}

func save(t *testing.T, s *storetest.Server) (location string) {
	t.Helper()
	cfg := s.Config(t)
	saver, err := snapshot.NewSaver(cfg, s.Dir, s.Store, prometheus.NewRegistry(), s.Log)
	must(t, err)
	must(t, saver.Save(t.Context(), snapshot.SettingsOf(cfg), func(e snapshot.Event) {
		if e.Saved != nil {
			location = e.Saved.Location
		}
	}))
	return location
}

// A follower acknowledges a write once it is in its log, and may die before it hears that it was committed.
func TestResetKeepsWritesThatAreOnlyInTheLog(t *testing.T) {
	s := storetest.Started(t, "one")
	revision := s.Put(t, "k", "in the database")
	s.Stop(t)

	walDir := etcdfile.WALPath(s.Dir.Etcd())
	snapshots, err := wal.ValidSnapshotEntries(zap.NewNop(), walDir)
	must(t, err)
	log, err := wal.Open(zap.NewNop(), walDir, snapshots[len(snapshots)-1])
	must(t, err)
	_, state, entries, err := log.ReadAll()
	must(t, err)
	// As the API server writes: only if the key is still at the revision that it read.
	write, err := proto.Marshal(&pb.InternalRaftRequest{Header: &pb.RequestHeader{ID: 1}, Txn: &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: []byte("k"), Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: revision}}},
		Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("k"), Value: []byte("in the log")}}}},
	}})
	must(t, err, log.Save(state, []*raftpb.Entry{{Term: state.Term, Index: new(entries[len(entries)-1].GetIndex() + 1), Data: write}}), log.Close())

	run(t, s, "--cluster-reset")
	s.MustStart(t)
	if got := s.Get(t, "k"); got != "in the log" {
		t.Fatalf("the reset kept the write %s", got)
	}

	s.Stop(t)
	must(t, os.RemoveAll(walDir))
	run(t, s, "--cluster-reset")
	if s.MustStart(t); s.Get(t, "k") != "in the log" {
		t.Fatal("a reset without a log lost the database")
	}
}

func TestResetInAConfigFileActsOnce(t *testing.T) {
	s := storetest.Started(t, "one")
	s.Put(t, "k", "saved")
	file := filepath.Join(t.TempDir(), "config.yaml")
	must(t, os.WriteFile(file, []byte("cluster-reset: true\ncluster-reset-restore-path: "+save(t, s)+"\n"), 0o600))
	s.Stop(t)
	if !run(t, s, "--config="+file) || run(t, s, "--config="+file) || run(t, s, "--config="+file) {
		t.Fatal("the file must act at the first start alone")
	}
	if !run(t, s, "--config="+file, "--cluster-reset") || run(t, s, "--config="+file) {
		t.Fatal("the flag must always act")
	}
	if run(t, s) || !run(t, s, "--config="+file) {
		t.Fatal("after a start without the key, the file must act again")
	}
	if old, _ := filepath.Glob(s.Dir.Etcd() + "-old-*"); len(old) != 3 {
		t.Fatalf("three resets kept %v", old)
	}
}

func TestRestoreDropsTheAlarmsOfFormerMembers(t *testing.T) {
	s := storetest.Started(t, "one")
	members, err := s.Client().MemberList(t.Context())
	must(t, err)
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: members.Members[0].ID, Alarm: pb.AlarmType_CORRUPT}
	_, err = pb.NewMaintenanceClient(s.Client().ActiveConnection()).Alarm(t.Context(), alarm)
	must(t, err)
	location := save(t, s)
	s.Stop(t)
	run(t, s, "--cluster-reset", "--cluster-reset-restore-path="+location)
	s.MustStart(t)
	s.Put(t, "k", "v")
}

// Every later release must restore this file. Never replace it; add one for each new format.
func TestASnapshotOfFormat1Restores(t *testing.T) {
	s := storetest.New(t, "fresh", "--token=format-1")
	run(t, s, "--cluster-reset", "--cluster-reset-restore-path=testdata/format-1.zip")
	s.MustStart(t)
	if got := s.Get(t, "/registry/example"); got != "kept" || s.Identity.Secrets.Agent != "format-1-agent" {
		t.Fatalf("restored %q", got)
	}
}

func TestAForeignSnapshotGetsANextStep(t *testing.T) {
	s := storetest.Started(t, "one", "--token=format-1")
	_, err := s.Client().Delete(t.Context(), bootstrap.Key)
	must(t, err)
	notPostern := save(t, s)
	s.Stop(t)
	for want, args := range map[string][]string{
		"restore it with the program that made it":       {"--cluster-reset-restore-path=" + notPostern},
		"of another cluster or the token is wrong; give": {"--cluster-reset-restore-path=testdata/format-1.zip", "--token=another"},
		// The stored token has the right password, and pins this cluster's CA.
		"to replace this cluster with that one, give": {"--cluster-reset-restore-path=testdata/format-1.zip", "--token="},
	} {
		_, err := Run(t.Context(), s.Config(t, append(args, "--cluster-reset")...), s.Dir, s.Log, nil)
		storetest.Refused(t, err, want, "unchanged")
	}
}

func TestRevisionsOnlyGrow(t *testing.T) {
	now := time.Now()
	first := nextRevision(1000, now)
	// An hour at 100,000 writes a second, then the same snapshot on a host that knows nothing of it.
	seen := first + 3600*100_000
	if again := nextRevision(1000, now.Add(time.Hour)); again <= seen || again > maxRevision {
		t.Errorf("a second restore starts at %d, and clients saw %d", again, seen)
	}
	if lost := nextRevision(seen, time.Unix(0, 0)); lost < seen+1e9 {
		t.Errorf("with a clock that is not set: %d after %d", lost, seen)
	}
}
