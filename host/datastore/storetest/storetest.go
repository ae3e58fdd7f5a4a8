// Package storetest runs real etcd members inside a test's process, on loopback.
package storetest

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/logging"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
)

// Token is the server token of every Server, unless its arguments give another.
const Token = "a-test-token"

// A Server is the datastore half of postern server.
type Server struct {
	*datastore.Store // nil while stopped
	Identity         *bootstrap.Identity
	Authorities      *pki.Authorities
	Keeper           *pki.Keeper
	Dir              datadir.Dir
	Log              *slog.Logger
	// Args are flags of postern server. Changes take effect at the next Start.
	Args []string
}

// New returns a stopped Server with a loopback address of its own.
func New(t testing.TB, name string, args ...string) *Server {
	t.Helper()
	dir := t.TempDir()
	empty := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(empty, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	ip := fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(250), rand.IntN(250), 1+rand.IntN(250)) // it only keeps tests apart
	s := &Server{Dir: datadir.Dir(dir), Log: logging.New(t.Output(), "text", false).With("server", name), Args: slices.Concat([]string{
		"--config=" + empty, "--data-dir=" + dir, "--node-name=" + name, "--node-ip=" + ip, "--token=" + Token, "--disable-agent",
		"--etcd-arg=listen-client-urls=https://" + ip + ":2379", "--etcd-arg=listen-peer-urls=https://" + ip + ":2380", "--etcd-arg=listen-metrics-urls=",
	}, args)}
	t.Cleanup(func() { s.Stop(t) })
	return s
}

// Started returns a running Server.
func Started(t testing.TB, name string, args ...string) *Server {
	t.Helper()
	s := New(t, name, args...)
	s.MustStart(t)
	return s
}

// Config parses Args and more.
func (s *Server) Config(t testing.TB, more ...string) *config.Config {
	t.Helper()
	cfg, err := config.Parse(config.RoleServer, slices.Concat(s.Args, more)...)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

// Start does what postern server does before it starts the API server.
func (s *Server) Start(t testing.TB) error {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cfg := s.Config(t)
	p := datastore.Params{Live: config.NewLive(cfg), Dir: s.Dir, Log: s.Log, Keeper: pki.NewKeeper(s.Dir.TLS(), 0, s.Log)}
	vault, err := datastore.NewVault(cfg, s.Dir, s.Log)
	if err != nil {
		return err
	}
	if p.Identity, err = bootstrap.Load(ctx, cfg, s.Dir, vault, s.Log); err != nil {
		return err
	}
	if p.Authorities, err = pki.Open(s.Dir.TLS()); err != nil {
		return err
	}
	if p.Node, err = nodeinfo.Describe(cfg); err != nil {
		return err
	}
	store, err := datastore.New(p)
	if err != nil {
		return err
	}
	if err := store.Start(ctx); err != nil {
		return err
	}
	s.Store, s.Identity, s.Authorities, s.Keeper = store, p.Identity, p.Authorities, p.Keeper
	return nil
}

// MustStart fails the test unless Start succeeds.
func (s *Server) MustStart(t testing.TB) {
	t.Helper()
	if err := s.Start(t); err != nil {
		t.Fatal(err)
	}
}

// Stop stops the Server if it runs.
func (s *Server) Stop(t testing.TB) {
	t.Helper()
	if s.Store == nil {
		return
	}
	if err := s.Store.Stop(context.Background()); err != nil {
		t.Error(err)
	}
	s.Store = nil
}

// Put writes a key and returns the revision.
func (s *Server) Put(t testing.TB, key, value string) int64 {
	t.Helper()
	resp, err := s.Client().Put(t.Context(), key, value)
	if err != nil {
		t.Fatal(err)
	}
	return resp.Header.Revision
}

// Get reads a key, which is "" if it does not exist.
func (s *Server) Get(t testing.TB, key string) string {
	t.Helper()
	resp, err := s.Client().Get(t.Context(), key)
	if err != nil {
		t.Fatal(err)
	}
	if len(resp.Kvs) == 0 {
		return ""
	}
	return string(resp.Kvs[0].Value)
}

// Refused fails the test unless err holds each of the texts.
func Refused(t testing.TB, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Fatalf("got error %v, want one that holds %q", err, text)
		}
	}
}
