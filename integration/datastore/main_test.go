//go:build linux

// Package datastore tests several servers, snapshots and recovery, with real processes on separate hosts.
package datastore

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/snapshot"
	"github.com/postern-project/postern/integration/lab"
)

const (
	etcdReady = "Managed etcd is ready"
	resetDone = "Managed etcd cluster membership has been reset"
)

var (
	weed = lab.Conda("seaweedfs", "weed")
	// bare is a server with nothing but etcd and the API server.
	bare = []string{"--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--disable=coredns", "--debug=false"}
)

func TestMain(m *testing.M) { lab.Main(m, lab.NodeTools, weed) }

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func with(args []string, more ...string) []string { return slices.Concat(args, more) }

func dirOf(h *lab.Host) datadir.Dir { return datadir.Dir(h.DataDir) }

// startCluster returns ready servers of the given names, on hosts of those names.
func startCluster(t *testing.T, host func(lab.T, string) *lab.Host, args []string, names ...string) []*lab.Server {
	t.Helper()
	servers := []*lab.Server{host(t, names[0]).StartServer(t, args...)}
	for _, name := range names[1:] {
		servers = append(servers, host(t, name).JoinServer(t, servers[0], args...))
	}
	waitReady(t, servers...)
	return servers
}

func waitReady(t *testing.T, servers ...*lab.Server) {
	t.Helper()
	for _, s := range servers {
		s.WaitReady(t)
	}
}

// refused waits for a server to exit with an error that holds the parts.
func refused(t *testing.T, s *lab.Server, parts ...string) {
	t.Helper()
	s.WaitLog(t, parts...)
	if code := s.Wait(t); code != 1 {
		t.Fatalf("%s exited with status %d", s.Host.Name, code)
	}
}

// resetArgs is the server's own command line, made into a reset.
func resetArgs(s *lab.Server, more ...string) []string {
	return slices.Concat(s.Args, []string{"--cluster-reset"}, more)
}

func reset(t *testing.T, s *lab.Server, more ...string) {
	t.Helper()
	result := s.Host.Run(t, resetArgs(s, more...)...)
	if result.OK(t); !strings.Contains(result.Stderr, resetDone) || !strings.Contains(result.Stderr, "On each other server") {
		t.Fatalf("the reset does not say what to do next: %s", result.Stderr)
	}
}

func restoreFrom(path string) string { return "--cluster-reset-restore-path=" + path }

func postern[T any](t *testing.T, h *lab.Host, args ...string) (out T) {
	t.Helper()
	must(t, json.Unmarshal([]byte(h.Postern(t, with(args, "-o", "json")...).OK(t)), &out))
	return out
}

// save returns the path of a new snapshot.
func save(t *testing.T, s *lab.Server, args ...string) string {
	t.Helper()
	s.WaitReady(t)
	return strings.TrimPrefix(postern[[]snapshot.File](t, s.Host, with([]string{"etcd-snapshot", "save"}, args...)...)[0].Location, "file://")
}

func members(t *testing.T, s *lab.Server) []datastore.Member {
	t.Helper()
	return postern[[]datastore.Member](t, s.Host, "member", "ls")
}

// waitVoters waits until the members are exactly these, all healthy and voting.
func waitVoters(t *testing.T, s *lab.Server, names ...string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprint("the voters ", names), func() error {
		all := members(t, s)
		if !slices.EqualFunc(all, names, func(m datastore.Member, name string) bool {
			return m.Name == name && m.Healthy && m.Role != datastore.RoleLearner
		}) {
			return fmt.Errorf("%+v", all)
		}
		return nil
	})
}

func waitContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), lab.WaitLimit)
	t.Cleanup(cancel)
	return ctx
}

func connect(t *testing.T, from *lab.Host, address string) error {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	conn, err := from.DialContext(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	}
	return err
}

// fingerprint covers the name and content of everything under dir.
func fingerprint(t *testing.T, dir string) string {
	t.Helper()
	sum := sha256.New()
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if fmt.Fprintln(sum, strings.TrimPrefix(path, dir)); !entry.Type().IsRegular() {
			return nil
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.Copy(sum, file)
		return err
	}))
	return fmt.Sprintf("%x", sum.Sum(nil))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}

// api is a *lab.Server or a *lab.Cluster.
type api interface {
	Apply(t lab.T, manifest string)
	WaitKubectl(t lab.T, want string, args ...string) string
}

func createMap(t *testing.T, s api, name string) {
	t.Helper()
	s.Apply(t, fmt.Sprintf(`{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":%q,"labels":{"test":"yes"}}}`, name))
}

// wantMaps checks that these, of the ConfigMaps from createMap, are all that exist.
func wantMaps(t *testing.T, s api, names string) {
	t.Helper()
	if got := s.WaitKubectl(t, "", "get", "configmaps", "-l", "test", "-o", "jsonpath={.items[*].metadata.name}"); got != names {
		t.Fatalf("the ConfigMaps are %q, want %q", got, names)
	}
}
