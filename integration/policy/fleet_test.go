//go:build linux

package policy

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/sandbox"
	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
	"github.com/postern-project/postern/sdk"
)

var bareServer = []string{"--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--debug=false"}

// guardOf returns a module that denies guardedPort with the reason. It is padded with
// bytes that do not compress, so that it is large but compiles in no time.
func guardOf(reason string, padding int) string {
	noise := make([]byte, padding)
	_, _ = rand.Read(noise)
	return string(w.AnsweringPort(guardedPort, sdk.Deny(reason)).Binary()) + "\x00" + w.Sized(w.Sized("padding")+string(noise))
}

type fleet struct {
	servers []*lab.Server
	target  string // listens, and every server can reach it
}

// decides checks each server once: the commands return only when all have acted.
func (f *fleet) decides(t *testing.T, reason string) {
	t.Helper()
	for _, s := range f.servers {
		route := traffic.Route{Socket: s.EgressSocket(), Target: f.target}
		err := route.Try()
		if reason != "" {
			err = refused(route, "403", "policy guard", reason)
		}
		if err != nil {
			t.Fatalf("%s: %v", s.Host.Name, err)
		}
	}
}

func (f *fleet) add(t *testing.T, servers ...*lab.Server) {
	t.Helper()
	f.servers = append(f.servers, servers...)
	for _, s := range f.servers {
		s.WaitReady(t)
	}
	for _, s := range f.servers {
		lab.Eventually(t, "the servers to know each other", func() error {
			listed, err := s.Host.Etcd(t).Get(t.Context(), "/postern/servers/", clientv3.WithPrefix(), clientv3.WithCountOnly())
			if err == nil && int(listed.Count) != len(f.servers) {
				err = fmt.Errorf("%d are listed", listed.Count)
			}
			return err
		})
	}
}

func awaitOutput(t *testing.T, h *lab.Host, want string, present bool, args ...string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("%q in %v to be %v", want, args, present), func() error {
		if out := squeeze(h.Postern(t, args...).Output()); strings.Contains(out, want) != present {
			return fmt.Errorf("it printed %s", out)
		}
		return nil
	})
}

func TestEveryServerDecidesAlike(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	f := &fleet{target: l.Hub.Address(guardedPort)}
	go traffic.Serve(l.Hub.Listen(t, f.target))
	first := l.Host(t, "server-1").StartServer(t, bareServer...)
	f.add(t, first, l.Host(t, "server-2").JoinServer(t, first, bareServer...), l.Host(t, "server-3").JoinServer(t, first, bareServer...))
	one, two, three := first.Host, f.servers[1].Host, f.servers[2].Host
	install := func(h *lab.Host, module string) lab.Result {
		return h.Postern(t, "policy", "install", h.WriteFile(t, "guard.wasm", module))
	}
	f.decides(t, "")

	t.Log("A file on one server shows as a difference, until an install outranks it.")
	byHand := guardOf("by hand", 0)
	must(t, os.MkdirAll(three.Path(pluginsDir), 0o755))
	three.WriteFile(t, pluginsDir+"/guard.wasm", byHand)
	awaitOutput(t, one, "server-3 runs sha256 "+sandbox.Sum([]byte(byHand))[:12], true, "policy", "ls")
	awaitOutput(t, three, "the servers differ: server-1 does not run it; server-2 does not run it", true, "status")
	start := time.Now()
	contains(t, squeeze(install(one, guardOf("version one", 3<<20)).OK(t)), "Installed guard as version 1", "server-1 in force server-2 in force server-3 in force")
	t.Logf("The install took %s.", time.Since(start))
	f.decides(t, "version one")
	awaitOutput(t, three, "differ", false, "status")
	must(t, os.Remove(three.Path(pluginsDir+"/guard.wasm")))

	install(two, guardOf("version two", 3<<20)).OK(t)
	f.decides(t, "version two")
	saved := filepath.Join(one.Dir, "saved")
	must(t, os.Mkdir(saved, 0o700))
	one.Postern(t, "etcd-snapshot", "save", "--dir", saved).OK(t)

	t.Log("Bad modules change nothing.")
	install(one, guardOf("cut", 100)[:200]).Fails(t, "damaged or incomplete")
	install(one, guardOf("large", 16<<20)).Fails(t, "larger than the limit")
	install(one, string(w.Module{Initialize: w.Unreachable}.Binary())).Fails(t, "nothing has changed", "does not start")
	f.decides(t, "version two")

	t.Log("A server that joins routes nothing without the module.")
	f.add(t, l.Host(t, "server-4").JoinServer(t, first, bareServer...))
	f.decides(t, "version two")

	contains(t, three.Postern(t, "policy", "rollback", "guard").OK(t), "back to version 1, as version 3", "server-4")
	f.decides(t, "version one")
	two.Postern(t, "policy", "rm", "guard").OK(t)
	f.decides(t, "")
	one.Postern(t, "policy", "rollback", "guard").OK(t)
	f.decides(t, "version one")

	t.Log("A server dies while it writes a module.")
	watch := one.Etcd(t).Watch(t.Context(), "/postern/policy-chunks/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	<-watch
	fourth := f.servers[3]
	command := fourth.Host.Start(t, lab.Postern.Path(t), "policy", "install", "--data-dir", fourth.Host.DataDir, fourth.Host.WriteFile(t, "guard.wasm", guardOf("never", 15<<20)))
	<-watch
	fourth.Kill(t)
	if command.Wait(t) == 0 {
		t.Fatal("the install ended before the server was killed")
	}
	f.servers = f.servers[:3]
	f.decides(t, "version one")
	wantHistory(t, two, 5)

	t.Log("A snapshot brings back the module of its time, with its history.")
	for _, s := range append(f.servers, fourth) {
		s.Host.PowerOff()
	}
	snapshots, _ := filepath.Glob(filepath.Join(saved, "*"))
	bare := l.Host(t, "server-5")
	bare.Postern(t, "server", "--cluster-reset", "--token="+lab.Token, "--cluster-reset-restore-path="+slices.Min(snapshots)).OK(t)
	restored := bare.StartServer(t, bareServer...)
	f.servers = nil
	f.add(t, restored, l.Host(t, "server-6").JoinServer(t, restored, bareServer...))
	f.decides(t, "version two")
	wantHistory(t, bare, 2)
	bare.Postern(t, "policy", "rollback", "guard").OK(t)
	f.decides(t, "version one")
}

func wantHistory(t *testing.T, h *lab.Host, length int) {
	t.Helper()
	var versions []policy.Version
	must(t, json.Unmarshal([]byte(h.Postern(t, "policy", "history", "guard", "-o", "json").OK(t)), &versions))
	if len(versions) != length || !versions[length-1].Current || versions[1].Server != "server-2" {
		t.Errorf("got %+v, want %d versions", versions, length)
	}
}
