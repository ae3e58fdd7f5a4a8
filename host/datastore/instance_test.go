//go:build linux

package datastore

import (
	"context"
	"log/slog"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
)

// A restarting etcd drops the start of its log just before it tells raft that
// it has applied it, and an election in between is fatal. So this asks for
// elections without a pause, where a start asks fifty times a second.
func TestAnEarlyElectionNeverFailsAStart(t *testing.T) {
	ec := embed.NewConfig()
	ec.Dir, ec.UnsafeNoFsync = t.TempDir(), true
	ec.ListenPeerUrls, ec.ListenClientUrls = nil, nil
	// So long that only an election that was asked for ends the wait.
	ec.TickMs, ec.ElectionMs = 5000, 50000
	for restart := range 100 {
		e, err := startInstance(t.Context(), *ec, slog.New(slog.DiscardHandler))
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := endingWith(t.Context(), e.alive)
		for e.Server.Leader() == 0 && ctx.Err() == nil {
			e.electSoleMember()
		}
		err = e.awaitReady(ctx, func() error { return nil })
		for i := 0; i < 150 && restart == 0 && err == nil; i++ {
			_, err = e.Server.Put(ctx, &pb.PutRequest{Key: []byte("k")})
		}
		if cancel(); err != nil {
			t.Fatalf("restart %d: %v", restart, err)
		}
		if err := e.close(context.Background()); err != nil {
			t.Fatal(err)
		}
	}
}
