//go:build linux

package snapshot

import (
	"context"
	"crypto/sha256"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	bolt "go.etcd.io/bbolt"

	"github.com/postern-project/postern/host/datastore/storetest"
	"github.com/postern-project/postern/host/token"
)

// damagePage zeroes the root page of a snapshot's keys and mends the checksum, as if the database had been damaged before the save.
func damagePage(t *testing.T, path string) {
	t.Helper()
	db, err := bolt.Open(path, 0o600, &bolt.Options{ReadOnly: true})
	must(t, err)
	var offset int
	must(t, db.View(func(tx *bolt.Tx) error {
		offset = int(tx.Bucket([]byte("key")).Root()) * db.Info().PageSize
		return nil
	}), db.Close())
	file, err := os.ReadFile(path)
	must(t, err)
	database := file[:len(file)-sha256.Size]
	clear(database[offset:][:os.Getpagesize()])
	sum := sha256.Sum256(database)
	must(t, os.WriteFile(path, append(database, sum[:]...), 0o600))
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func TestSaving(t *testing.T) {
	server := storetest.Started(t, "one")
	revision := server.Put(t, "k", "v")
	setUp := func(t *testing.T, args ...string) (*Saver, *Archive) {
		cfg := server.Config(t, append(args, "--etcd-snapshot-dir="+t.TempDir())...)
		saver, err := NewSaver(cfg, server.Dir, server.Store, prometheus.NewRegistry(), server.Log)
		if err != nil {
			t.Fatal(err)
		}
		archive, _ := NewArchive(saver.settings)
		return saver, archive
	}
	save := func(t *testing.T, saver *Saver, scheduled bool) (name string) {
		err := saver.attempt(t.Context(), &job{settings: saver.settings, scheduled: scheduled, send: func(e Event) {
			if e.Saved != nil {
				name = e.Saved.Name
			}
		}})
		if err != nil {
			t.Fatal(err)
		}
		return name
	}
	names := func(a *Archive) (names []string) {
		files, _ := a.local.list(t.Context())
		for _, file := range files {
			names = append(names, file.Name)
		}
		return names
	}

	t.Run("holds the latest write, and verifies with the token alone", func(t *testing.T) {
		saver, archive := setUp(t, "--etcd-snapshot-compress")
		name := save(t, saver, false)
		contents, err := archive.Verify(t.Context(), name, token.Token{Password: storetest.Token}, nil)
		if err != nil || contents.Revision < revision || !contents.TokenChecked || !strings.HasSuffix(name, zipSuffix) {
			t.Fatalf("%s: %+v, %v", name, contents, err)
		}
		_, err = archive.Verify(t.Context(), name, token.Token{Password: "another"}, nil)
		storetest.Refused(t, err, "does not decrypt")
	})
	t.Run("the schedule spares a snapshot saved by hand under its name", func(t *testing.T) {
		saver, archive := setUp(t, "--etcd-snapshot-retention=1")
		byHand := save(t, saver, false)
		save(t, saver, true)
		want := []string{byHand, save(t, saver, true)}
		if got := names(archive); !slices.Equal(got, want) {
			t.Fatalf("have %v, want %v", got, want)
		}
	})
	t.Run("damaged snapshots do not count towards the retention", func(t *testing.T) {
		saver, archive := setUp(t, "--etcd-snapshot-retention=2")
		good, bad := save(t, saver, true), save(t, saver, true)
		damagePage(t, archive.local.path(bad))
		_, err := archive.Verify(t.Context(), bad, token.Token{}, nil)
		storetest.Refused(t, err, "is damaged", "holds only zeros")
		newer := save(t, saver, true)
		deleted, err := archive.Prune(t.Context())
		if got := names(archive); err != nil || len(deleted) > 0 || !slices.Equal(got, []string{good, bad, newer}) {
			t.Fatalf("have %v after pruning %v: %v", got, deleted, err)
		}
		if want := []string{newer, save(t, saver, true)}; !slices.Equal(names(archive), want) {
			t.Fatalf("have %v, want %v", names(archive), want)
		}
	})
	t.Run("one unknown name deletes nothing", func(t *testing.T) {
		saver, archive := setUp(t)
		name := save(t, saver, false)
		_, err := archive.Delete(t.Context(), []string{name, "../" + name})
		storetest.Refused(t, err, "nothing was deleted")
		if deleted, err := archive.Delete(t.Context(), []string{name}); err != nil || len(deleted) != 1 || names(archive) != nil {
			t.Fatalf("deleted %v: %v", deleted, err)
		}
	})
	t.Run("an interrupted save leaves no file and prunes none", func(t *testing.T) {
		saver, archive := setUp(t, "--etcd-snapshot-retention=1")
		before := save(t, saver, true)
		if err := os.WriteFile(archive.local.path(".1@one.partial"), nil, 0o600); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		err := saver.attempt(ctx, &job{settings: saver.settings, scheduled: true, send: func(Event) { cancel() }})
		if entries, _ := os.ReadDir(string(archive.local)); err == nil || len(entries) != 1 || entries[0].Name() != before {
			t.Fatalf("left %v: %v", entries, err)
		}
	})
}
