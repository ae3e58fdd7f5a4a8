//go:build linux

package datastore_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/datastore/storetest"
	"github.com/postern-project/postern/host/etcdfile"
	"github.com/postern-project/postern/host/pki"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// etcd's flag parser writes to globals, so these tests cannot run in parallel.

func TestRestartKeepsDataAndKeys(t *testing.T) {
	s := storetest.Started(t, "one")
	s.Put(t, "k", "v")
	first := s.Identity
	if stored := s.Get(t, bootstrap.Key); stored == "" || strings.Contains(stored, first.Secrets.Agent) {
		t.Fatalf("the datastore holds %q, want sealed keys", stored)
	}
	s.Stop(t)
	args := s.Args
	restart := func(t *testing.T) {
		s.Args = args
		s.MustStart(t)
		defer s.Stop(t)
		if s.Get(t, "k") != "v" || !s.Identity.Bundle.Equal(first.Bundle) || s.Identity.Secrets != first.Secrets {
			t.Fatal("the data, the keys or the tokens changed")
		}
	}
	refused := func(t *testing.T, arg string, texts ...string) {
		s.Args = append(args[:len(args):len(args)], arg)
		storetest.Refused(t, s.Start(t), texts...)
	}
	t.Run("after starts that were refused", func(t *testing.T) {
		refused(t, "--token=another", "token differs", s.Dir.TokenFile())
		refused(t, "--token=K10"+strings.Repeat("0", 64)+"::server:"+storetest.Token, "another cluster")
		refused(t, "--etcd-arg=initial-advertise-peer-urls=https://127.0.0.9:2380", "address has changed", "--cluster-reset")
		refused(t, "--datastore-endpoint=http://127.0.0.1:1", "left behind")
		restart(t)
	})
	t.Run("lost keys come back from the datastore", func(t *testing.T) {
		must(t, os.RemoveAll(s.Dir.TLS()), os.Remove(s.Dir.TokenFile()), os.Remove(s.Dir.AgentTokenFile()))
		refused(t, "--token=another", "does not decrypt")
		restart(t)
	})
	t.Run("foreign keys never replace the stored ones", func(t *testing.T) {
		foreign, err := pki.NewBundle()
		must(t, err, foreign.Write(s.Dir.TLS()))
		refused(t, "--debug=false", "not those in the datastore")
		must(t, os.RemoveAll(s.Dir.TLS()))
		restart(t)
	})
	t.Run("damaged data is explained and left alone", func(t *testing.T) {
		database, garbage := etcdfile.DatabasePath(s.Dir.Etcd()), bytes.Repeat([]byte("x"), 1<<15)
		must(t, os.WriteFile(database, garbage, 0o600))
		refused(t, "--debug=false", "damaged", "--cluster-reset-restore-path")
		if now, _ := os.ReadFile(database); !bytes.Equal(now, garbage) {
			t.Fatal("the start changed the database")
		}
		must(t, os.RemoveAll(etcdfile.WALPath(s.Dir.Etcd())))
		refused(t, "--debug=false", "damaged", "is missing")
	})
	t.Run("missing data is not taken for a new cluster", func(t *testing.T) {
		must(t, os.RemoveAll(s.Dir.DB()))
		marker := s.Dir.Path("server", "initialized")
		refused(t, "--debug=false", "has run before", marker)
		must(t, os.Remove(marker))
		s.MustStart(t)
	})
}

func TestDamagedLogIsAnErrorNotAnExit(t *testing.T) {
	s := storetest.Started(t, "one")
	s.Stop(t)
	logs, err := filepath.Glob(filepath.Join(etcdfile.WALPath(s.Dir.Etcd()), "*.wal"))
	must(t, err)
	log, err := os.OpenFile(logs[0], os.O_WRONLY, 0)
	must(t, err)
	_, err = log.WriteAt(bytes.Repeat([]byte("x"), 64), 1000)
	must(t, err, log.Close())
	storetest.Refused(t, s.Start(t), "--cluster-reset-restore-path")
}

func TestADamagedPageIsNamedAtTheStart(t *testing.T) {
	s := storetest.Started(t, "one")
	s.Stop(t)
	database := etcdfile.DatabasePath(s.Dir.Etcd())
	db, err := bolt.Open(database, 0o600, &bolt.Options{NoFreelistSync: true})
	must(t, err)

	// A program that has the database open is no damage.
	err = s.Start(t)
	if storetest.Refused(t, err, "no other program"); strings.Contains(err.Error(), "reset") {
		t.Fatalf("a lock gets the advice to reset: %v", err)
	}

	var page int64
	must(t, db.View(func(tx *bolt.Tx) error {
		page = int64(tx.Bucket([]byte("key")).Root())
		return nil
	}), db.Close())
	file, err := os.OpenFile(database, os.O_WRONLY, 0)
	must(t, err)
	_, err = file.WriteAt(make([]byte, os.Getpagesize()), page*int64(os.Getpagesize()))
	must(t, err, file.Close())
	storetest.Refused(t, s.Start(t), "data is damaged", fmt.Sprintf("page %d of the database", page), "--cluster-reset-restore-path")
}

// etcd makes its database, then its log, and only then writes to either.
func TestAFirstStartThatWasKilledStartsOver(t *testing.T) {
	s := storetest.New(t, "one")
	s.Args = append(s.Args, "--etcd-arg=listen-peer-urls=https://"+occupiedPort(t))
	storetest.Refused(t, s.Start(t), "stop what uses that port")
	s.Args = s.Args[:len(s.Args)-1]
	must(t, os.RemoveAll(filepath.Join(s.Dir.Etcd(), "member")), os.MkdirAll(filepath.Dir(etcdfile.DatabasePath(s.Dir.Etcd())), 0o700))
	db, err := bolt.Open(etcdfile.DatabasePath(s.Dir.Etcd()), 0o600, nil)
	must(t, err)
	log, err := wal.Create(zap.NewNop(), etcdfile.WALPath(s.Dir.Etcd()), nil)
	must(t, err, db.Close(), log.Close())
	s.MustStart(t)
	s.Put(t, "k", "v")
}

func occupiedPort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener.Addr().String()
}

func TestAllowedNamesAdmitPosternAndNoOneElse(t *testing.T) {
	s := storetest.Started(t, "one", "--etcd-arg=client-cert-allowed-hostname=backup.example", "--etcd-arg=peer-cert-allowed-cn=other-peer")
	s.Put(t, "k", "v")
	cas, err := pki.Open(s.Dir.TLS())
	must(t, err)
	keeper, host := pki.NewKeeper(t.TempDir(), 0, s.Log), strings.TrimSuffix(strings.TrimPrefix(s.Access().Endpoints[0], "https://"), ":2379")
	for i, c := range []struct {
		port     string
		ca       *pki.CA
		name     string
		admitted bool
	}{
		{"2379", cas.EtcdServer, "backup.example", true}, {"2379", cas.EtcdServer, "stranger.example", false},
		{"2380", cas.EtcdPeer, "other-peer", true}, {"2380", cas.EtcdPeer, "etcd-peer", true}, {"2380", cas.EtcdPeer, "stranger", false},
	} {
		leaf, err := keeper.Ensure(fmt.Sprint(i), c.ca, pki.Spec{CommonName: c.name, Hosts: []string{c.name}, Client: true})
		must(t, err)
		// In TLS 1.2 the handshake itself tells a client that it was refused.
		conn, err := tls.Dial("tcp", host+":"+c.port, &tls.Config{
			RootCAs: c.ca.Pool(), Certificates: []tls.Certificate{*leaf.Certificate()}, MaxVersion: tls.VersionTLS12, NextProtos: []string{"h2", "http/1.1"},
		})
		if (err == nil) != c.admitted {
			t.Errorf("%s at port %s: %v", c.name, c.port, err)
		}
		if err == nil {
			_ = conn.Close()
		}
	}
}

func TestEtcdArgsThatRiskTheDataAreRefused(t *testing.T) {
	s := storetest.New(t, "one")
	args := s.Args
	for arg, want := range map[string]string{
		"force-new-cluster":                        "Postern manages",
		"data_dir=/elsewhere":                      "Postern manages",
		"client-cert-auth=false":                   "Postern manages",
		"listen-client-urls=http://127.0.0.1:2379": "use https",
		"quota-backend-bytes=lots":                 "quota-backend-bytes",
		"config-file=/etc/etcd.yaml":               "Postern manages",
		"max-learners=0":                           "at least one",
		"election-timeout=300":                     "5 times",
		"experimental-anything=1":                  "no such flag",
	} {
		s.Args = append(args[:len(args):len(args)], "--etcd-arg="+arg)
		storetest.Refused(t, s.Start(t), want)
	}
}

func TestFullDatabaseRecoversByItself(t *testing.T) {
	s := storetest.Started(t, "one", "--etcd-arg=quota-backend-bytes=4000000")
	value := strings.Repeat("x", 200_000)
	fill := func() {
		for {
			if _, err := s.Client().Put(t.Context(), "k", value); errors.Is(err, rpctypes.ErrNoSpace) {
				return
			} else if err != nil {
				t.Fatal(err)
			}
		}
	}
	fill()
	for ctx, _ := within(t); ; <-time.After(50 * time.Millisecond) {
		_, err := s.Client().Put(ctx, "after", "v")
		if !errors.Is(err, rpctypes.ErrNoSpace) {
			must(t, err)
			break
		}
	}
	// The same when the server restarts with the alarm raised.
	fill()
	s.Stop(t)
	s.MustStart(t)
	if s.Put(t, "again", "v"); s.Get(t, "k") != value || s.Get(t, "after") != "v" {
		t.Fatal("freeing space lost data")
	}
	// With too much live data it still starts, for reads and deletions.
	for i := 0; ; i++ {
		if _, err := s.Client().Put(t.Context(), fmt.Sprint("live/", i), value); err != nil {
			break
		}
	}
	s.Stop(t)
	s.Args = append(s.Args, "--etcd-arg=quota-backend-bytes=2000000")
	s.MustStart(t)
	if report := fmt.Sprint(s.Report(t.Context())); s.Get(t, "k") != value || !strings.Contains(report, "quota-backend-bytes") {
		t.Fatalf("a full database reports %s", report)
	}
}

func within(t *testing.T) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx, cancel
}

// One member serves as the external etcd of two more servers.
func TestServersOnAnExternalEtcdShareKeysAndOneLeader(t *testing.T) {
	etcd := storetest.Started(t, "etcd")
	_, err := etcd.Client().Delete(t.Context(), bootstrap.Key)
	must(t, err)
	access := etcd.Access()
	external := []string{"--datastore-endpoint=" + access.Endpoints[0], "--datastore-cafile=" + access.CAFile,
		"--datastore-certfile=" + access.CertFile, "--datastore-keyfile=" + access.KeyFile}
	a, b := storetest.Started(t, "a", external...), storetest.Started(t, "b", external...)
	if !a.Identity.Bundle.Equal(b.Identity.Bundle) || a.Identity.Secrets != b.Identity.Secrets || a.Identity.Bundle.Equal(etcd.Identity.Bundle) {
		t.Fatal("the second server did not take the first one's keys and tokens")
	}
	storetest.Refused(t, storetest.New(t, "c", append(external, "--token=another")...).Start(t), "does not decrypt")
	storetest.Refused(t, storetest.New(t, "c", append(external, "--datastore-cafile="+filepath.Join(a.Dir.TLS(), pki.ServerCAFile))...).Start(t), "check datastore-cafile")
	if _, err := a.Members(t.Context()); !errors.Is(err, datastore.ErrExternal) {
		t.Fatalf("members of an external etcd: %v", err)
	}

	events := make(chan string, 4)
	lead := func(s *storetest.Server, name string) context.CancelFunc {
		ctx, resign := within(t)
		go s.Lead(ctx, func(term context.Context) {
			events <- name + " leads"
			<-term.Done()
			events <- name + " stops"
		})
		return resign
	}
	expect := func(want string) {
		if got := <-events; got != want {
			t.Fatalf("%s, want %s", got, want)
		}
	}
	resignA := lead(a, "a")
	expect("a leads")
	resignB := lead(b, "b")
	for ctx, _ := within(t); ; <-time.After(10 * time.Millisecond) {
		resp, err := etcd.Client().Get(ctx, "/postern/leader/b")
		if must(t, err); len(resp.Kvs) > 0 {
			break
		}
	}
	resignA()
	expect("a stops")
	expect("b leads")
	resignB()
	expect("b stops")

	b.Stop(t)
	b.Args = b.Args[:len(b.Args)-len(external)]
	storetest.Refused(t, b.Start(t), "has run before", "datastore-endpoint")
	a.Stop(t)
	_, err = etcd.Client().Delete(t.Context(), bootstrap.Key)
	must(t, err)
	storetest.Refused(t, a.Start(t), "holds no cluster")
}

func TestWastedSpaceIsGivenBack(t *testing.T) {
	s := storetest.Started(t, "one", "--etcd-arg=quota-backend-bytes=16000000")
	value := strings.Repeat("x", 500_000)
	var revision int64
	for range 20 {
		revision = s.Put(t, "k", value)
	}
	_, err := s.Client().Compact(t.Context(), revision, clientv3.WithCompactPhysical())
	must(t, err)
	for ctx, _ := within(t); ; <-time.After(100 * time.Millisecond) {
		s.Put(t, "tick", "") // freed pages are counted at the next commit
		members, err := s.Members(ctx)
		if must(t, err, ctx.Err()); members[0].Healthy && members[0].DBSize < 2_000_000 {
			break
		}
	}
	if s.Get(t, "k") != value {
		t.Fatal("defragmenting lost data")
	}
}
