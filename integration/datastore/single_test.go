//go:build linux

package datastore

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/etcdfile"
	"github.com/postern-project/postern/integration/lab"
)

func zipOf(t *testing.T, name, content string, claimedSize uint64) string {
	var file bytes.Buffer
	archive := zip.NewWriter(&file)
	w, err := archive.CreateRaw(&zip.FileHeader{Name: name, CompressedSize64: uint64(len(content)), UncompressedSize64: claimedSize})
	must(t, err)
	_, err = w.Write([]byte(content))
	must(t, err, archive.Close())
	return file.String()
}

func TestOneServerIsRestored(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	args := with(bare, "--egress-selector-mode=pod", "--node-name=server")
	h := l.Host(t, "server")
	server, dir := h.StartServer(t, args...), dirOf(h)
	edge := l.Host(t, "edge")
	// The agent knows the server by a name, as it must if the server is ever to move.
	l.Resolve(t, "cluster.example", h.IP)
	agent := edge.StartAgent(t, server, "--disable-kubelet", "--server=https://cluster.example:6443")
	agent.WaitReady(t)
	server.StandInNode(t, edge)
	server.StandInPod(t, edge, "web")
	createMap(t, server, "before")
	plain, zipped := save(t, server), save(t, server, "--snapshot-compress", "--name=zipped")
	createMap(t, server, "later")

	t.Run("not while it runs", func(t *testing.T) {
		h.Run(t, resetArgs(server, restoreFrom(plain))...).Fails(t, "is in use by another postern process", "stop that one first")
		wantMaps(t, server, "before later")
	})
	t.Run("a save to a full disk leaves nothing", func(t *testing.T) {
		h.Run(t, "sh", "-c", "mkdir /run/small && mount -t tmpfs -o size=8k small /run/small").OK(t)
		for _, compress := range []string{"--snapshot-compress=false", "--snapshot-compress"} {
			h.Postern(t, "etcd-snapshot", "save", "--dir=/run/small", compress).Fails(t, "no space left on device")
			if left := h.Run(t, "ls", "-A", "/run/small").OK(t); left != "" {
				t.Fatalf("left %s", left)
			}
		}
	})
	seen, err := h.Etcd(t).Put(waitContext(t), "/seen", "")
	must(t, err)
	server.Stop(t)

	t.Run("bad input changes nothing", func(t *testing.T) {
		before, whole, packed := fingerprint(t, dir.Server()), readFile(t, plain), readFile(t, zipped)
		flip := func(s string) string { return s[:len(s)/2] + string([]byte{s[len(s)/2] ^ 1}) + s[len(s)/2+1:] }
		for i, c := range []struct{ content, want string }{
			{"", "not an etcd snapshot"},
			{"apiVersion: v1\nkind: ConfigMap\n", "not an etcd snapshot"},
			{whole[:len(whole)/2], "truncated"},
			{whole[:len(whole)-4096], "checksum does not match"},
			{flip(whole), "checksum does not match"},
			{packed[:len(packed)/2], "damaged or cut short"},
			{flip(packed), "corrupt"},
			{zipOf(t, "../../escaped", whole, uint64(len(whole))), "names a path"},
			{zipOf(t, "bomb", whole, 1<<40), "past the limit of 16 GiB"},
		} {
			path := h.WriteFile(t, fmt.Sprint("bad-", i), c.content)
			h.Run(t, resetArgs(server, restoreFrom(path))...).Fails(t, path, c.want, "unchanged")
			h.Postern(t, "etcd-snapshot", "verify", path).Fails(t, c.want)
		}
		h.Run(t, resetArgs(server, restoreFrom("/no/such/file"))...).Fails(t, "does not exist", "unchanged")
		h.Run(t, resetArgs(server, restoreFrom(dir.Snapshots()))...).Fails(t, "is a directory", "unchanged")
		h.Run(t, resetArgs(server, restoreFrom(zipped), "--token=wrong")...).Fails(t, "token does not decrypt", "unchanged")
		h.Run(t, resetArgs(server, "--token=wrong")...).Fails(t, "token does not decrypt", "unchanged")
		h.Postern(t, "etcd-snapshot", "verify", zipped, "--token-file", h.WriteFile(t, "wrong", "wrong\n")).Fails(t, "token does not decrypt")
		must(t, os.WriteFile(dir.Path("format"), []byte("2\n"), 0o600))
		h.Run(t, resetArgs(server, restoreFrom(plain))...).Fails(t, "format 2, newer than this release")
		must(t, os.WriteFile(dir.Path("format"), []byte("1\n"), 0o600))
		if fingerprint(t, dir.Server()) != before {
			t.Fatal("the data directory changed")
		}
	})
	t.Run("a full disk changes nothing", func(t *testing.T) {
		h.Run(t, "sh", "-c", `mkdir /run/full && mount -t tmpfs -o size=100m full /run/full && cp -r --sparse=always "$0" /run/full/data`, h.DataDir).OK(t)
		before := fingerprint(t, h.Path("/run/full/data/server"))
		h.Run(t, resetArgs(server, restoreFrom(zipped), "--data-dir=/run/full/data")...).Fails(t, "no space left on device", "free some space", "unchanged")
		if fingerprint(t, h.Path("/run/full/data/server")) != before {
			t.Fatal("the data directory changed")
		}
	})
	t.Run("a new address is explained, and a reset repairs it", func(t *testing.T) {
		h.Renumber(t)
		server.Restart(t)
		refused(t, server, "address has changed", h.Address(2380), "--cluster-reset")
		reset(t, server)
		server.Restart(t)
		wantMaps(t, server, "before later")
		if got := members(t, server); len(got) != 1 || got[0].PeerURL != "https://"+h.Address(2380) {
			t.Fatalf("%+v", got)
		}
		seen, err = h.Etcd(t).Put(waitContext(t), "/seen", "")
		must(t, err)
		server.Stop(t)
	})
	// ahead checks the server's revision against all that clients have seen.
	ahead := func(t *testing.T, s *lab.Server) {
		client := s.Host.Etcd(t)
		now, err := client.Get(waitContext(t), "/seen")
		if must(t, err); now.Header.Revision <= seen.Header.Revision {
			t.Fatalf("the revision is %d, and a client has seen %d", now.Header.Revision, seen.Header.Revision)
		}
		if watch := <-client.Watch(waitContext(t), "/seen", clientv3.WithRev(seen.Header.Revision+1)); !errors.Is(watch.Err(), rpctypes.ErrCompacted) {
			t.Fatalf("an old watch got %v, want it told of a compaction", watch.Err())
		}
		seen, err = client.Put(waitContext(t), "/seen", "")
		must(t, err)
	}
	t.Run("over a corrupt database, and ahead of every client", func(t *testing.T) {
		must(t, os.WriteFile(etcdfile.DatabasePath(dir.Etcd()), bytes.Repeat([]byte("rot "), 1<<16), 0o600))
		server.Restart(t)
		refused(t, server, "data is damaged", "--cluster-reset-restore-path")
		h.Run(t, resetArgs(server)...).Fails(t, "is damaged", "unchanged")
		former := fingerprint(t, dir.Etcd())
		reset(t, server, restoreFrom(filepath.Base(plain)))
		if old, _ := filepath.Glob(dir.Etcd() + "-old-*"); len(old) == 0 || fingerprint(t, old[len(old)-1]) != former {
			t.Fatalf("the former data is not kept: %v", old)
		}
		server.Restart(t)
		wantMaps(t, server, "before")
		ahead(t, server)
	})
	t.Run("on a fresh host, from the snapshot and the token alone", func(t *testing.T) {
		h.PowerOff()
		fresh := l.Host(t, "fresh")
		copied, tokenFile := fresh.WriteFile(t, "copy.zip", readFile(t, zipped)), fresh.WriteFile(t, "token", readFile(t, dir.TokenFile()))
		restore := with([]string{"server", "--cluster-reset", restoreFrom(copied)}, args...)
		fresh.Postern(t, restore...).Fails(t, "no token is set")
		fresh.Postern(t, with(restore, "--token-file="+tokenFile)...).OK(t)
		l.Resolve(t, "cluster.example", fresh.IP)
		edge.CutOff(t)
		rebuilt := fresh.StartServer(t, args...)
		wantMaps(t, rebuilt, "before")
		ahead(t, rebuilt)
		for _, file := range []string{"tls/server-ca.crt", "tls/service.key", "token", "agent-token"} {
			if readFile(t, dirOf(fresh).Path("server", file)) != readFile(t, dir.Path("server", file)) {
				t.Errorf("%s differs", file)
			}
		}
		rebuilt.WaitKubectl(t, "web", "get", "--raw", "/api/v1/namespaces/default/pods/web:8080/proxy/")
	})
}

// Each round kills a reset at one more line of its log. The restore is of another cluster's snapshot, so the CA keys and tokens must change with the data.
func TestAKilledResetLeavesTheOldDataOrTheNew(t *testing.T) {
	t.Parallel()
	foreign := filepath.Join(lab.Checkout(), "host", "recovery", "testdata", "format-1.zip")
	for name, args := range map[string][]string{"restore": {restoreFrom(foreign), "--token=format-1"}, "reset": nil} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := lab.New(t).Host(t, "server")
			// The token is whichever lies in the data directory.
			server := h.StartServer(t, with(bare, "--token=")...)
			// start stops short of the API server: the port opens once the keys on disk have matched those in etcd.
			start := func() (*clientv3.Client, *clientv3.GetResponse) {
				server.WaitLog(t, etcdReady)
				lab.Eventually(t, "the server's port", func() error { return connect(t, h, h.Address(6443)) })
				client := h.Etcd(t)
				resp, err := client.Get(waitContext(t), "/registry/example")
				must(t, err)
				return client, resp
			}
			client, _ := start()
			_, err := client.Put(waitContext(t), "/registry/example", "old")
			must(t, err)
			h.Reboot(t)
			h.Run(t, "cp", "-a", h.DataDir, "template").OK(t)
			oldToken := readFile(t, dirOf(h).TokenFile())

			var outcomes []string
			for finished := false; !finished; {
				h.Run(t, "sh", "-c", `rm -r "$0" && cp -a template "$0"`, h.DataDir).OK(t)
				run := startStepper(t, h, resetArgs(server, args...))
				for line := 0; run.hold(t) && line < len(outcomes); line++ {
					run.release()
				}
				run.kill()
				finished = run.cmd.ProcessState.Success()
				server.Restart(t)
				_, resp := start()
				h.Reboot(t)

				isNew, wantValue := resp.Header.Revision > 1e9, "old"
				if isNew && name == "restore" {
					wantValue = "kept"
				}
				sameToken := readFile(t, dirOf(h).TokenFile()) == oldToken
				kept, _ := filepath.Glob(dirOf(h).Etcd() + "-old-*")
				if len(resp.Kvs) != 1 || string(resp.Kvs[0].Value) != wantValue || sameToken != (wantValue == "old") || isNew != (len(kept) == 1) {
					t.Fatalf("got %v at revision %d, former token %t, former data %v, after a kill at:\n%s", resp.Kvs, resp.Header.Revision, sameToken, kept, &run.log)
				}
				outcomes = append(outcomes, map[bool]string{false: "old", true: "new"}[isNew])
			}
			// There is one point of no return, with several steps on each side.
			if got := strings.Join(outcomes, " "); strings.Contains(got, "new old") || !strings.Contains(got, "old old old old new new new new") {
				t.Fatalf("outcomes: %s", got)
			}
			t.Logf("outcomes: %s", outcomes)
		})
	}
}
