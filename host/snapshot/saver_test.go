//go:build linux

package snapshot

import (
	"context"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/datastore/storetest"
	"github.com/postern-project/postern/host/token"
)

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
		err := saver.save(t.Context(), saver.settings, scheduled, func(e Event) {
			if e.Saved != nil {
				name = e.Saved.Name
			}
		})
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
		err := saver.save(ctx, saver.settings, true, func(Event) { cancel() })
		if entries, _ := os.ReadDir(string(archive.local)); err == nil || len(entries) != 1 || entries[0].Name() != before {
			t.Fatalf("left %v: %v", entries, err)
		}
	})
	t.Run("S3 over TLS needs its CA, and a refusal keeps the file", func(t *testing.T) {
		s3 := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
		defer s3.Close()
		ca := filepath.Join(t.TempDir(), "ca.crt")
		text := "\ufeff" + strings.ReplaceAll(string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s3.Certificate().Raw})), "\n", "\r\n")
		if err := os.WriteFile(ca, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		for arg, want := range map[string]string{"--debug=false": "x509", "--etcd-s3-endpoint-ca=" + ca: "Access Denied", "--etcd-s3-skip-ssl-verify": "Access Denied"} {
			saver, archive := setUp(t, arg, "--etcd-s3", "--etcd-s3-bucket=bucket", "--etcd-s3-endpoint="+s3.Listener.Addr().String())
			storetest.Refused(t, saver.Save(t.Context(), saver.settings, func(Event) {}), want, "is kept at file://")
			if len(names(archive)) != 1 {
				t.Fatal("the local file is gone")
			}
		}
	})
}
