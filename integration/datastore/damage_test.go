//go:build linux

package datastore

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	bolt "go.etcd.io/bbolt"

	"github.com/postern-project/postern/host/etcdfile"
	"github.com/postern-project/postern/integration/lab"
)

func TestADamagedPageOfTheLiveDatabaseIsNamed(t *testing.T) {
	t.Parallel()
	h := lab.New(t).Host(t, "server")
	server := h.StartServer(t, bare...)
	server.WaitReady(t)
	// Pages in the middle of these are neither read nor written again.
	client := h.Etcd(t)
	for i := range 40 {
		_, err := client.Put(waitContext(t), fmt.Sprint("/filler/", i), strings.Repeat("x", 500))
		must(t, err)
	}
	good := save(t, server)
	db, err := bolt.Open(good, 0o600, &bolt.Options{ReadOnly: true, PreLoadFreelist: true})
	must(t, err)
	size, content, page := db.Info().PageSize, readFile(t, good), 0
	must(t, db.View(func(tx *bolt.Tx) error {
		for id := 2; int64(id*size) < tx.Size(); id++ {
			if info, _ := tx.Page(id); info.Type == "leaf" && strings.Contains(content[id*size:][:size], "/filler/20") {
				page = id
			}
		}
		return nil
	}), db.Close())
	if page == 0 {
		t.Fatal("found no page to damage")
	}
	live, err := os.OpenFile(etcdfile.DatabasePath(dirOf(h).Etcd()), os.O_WRONLY, 0)
	must(t, err)
	_, err = live.WriteAt(make([]byte, size), int64(page*size))
	must(t, err, live.Close())

	damage := fmt.Sprintf("page %d of the database, at byte %d, holds only zeros", page, page*size)
	for _, compress := range []string{"--snapshot-compress=false", "--snapshot-compress"} {
		h.Postern(t, "etcd-snapshot", "save", compress).Fails(t, "is damaged", damage, "earlier snapshots are kept")
	}
	must(t, wantText(h.Postern(t, "status").Err(), damage))

	// etcd's own client saves the damage under a good checksum.
	stream, err := client.Snapshot(waitContext(t))
	must(t, err)
	bad := filepath.Join(filepath.Dir(good), "on-demand-server-9000000000")
	file, err := os.Create(bad)
	must(t, err)
	_, err = file.ReadFrom(stream)
	must(t, err, file.Close(), stream.Close())
	h.Postern(t, "etcd-snapshot", "verify", bad).Fails(t, "is damaged", damage)
	if pruned := h.Postern(t, "etcd-snapshot", "prune", "--snapshot-retention=1").OK(t); pruned != "Deleted nothing\n" {
		t.Fatal(pruned)
	}

	server.Stop(t)
	server.Restart(t)
	refused(t, server, "data is damaged", damage)
	h.Run(t, resetArgs(server)...).Fails(t, damage, "unchanged")
	h.Run(t, resetArgs(server, restoreFrom(bad))...).Fails(t, damage, "unchanged")
	h.Run(t, resetArgs(server, restoreFrom(good), "--datastore-endpoint=https://"+h.Address(2379))...).Fails(t, "remove datastore-endpoint")
	reset(t, server, restoreFrom(good))
}
