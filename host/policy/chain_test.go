package policy

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/sandbox"
	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/sdktest"
)

// rig is a chain whose built-in modules are tiny ones that name their mode.
type rig struct {
	*Chain
	t    *testing.T
	dir  string
	live *config.Live
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	return newSerialRig(t)
}

func newSerialRig(t *testing.T) *rig {
	dir := filepath.Join(t.TempDir(), "plugins")
	live := config.NewLive(&config.Config{Egress: config.Egress{EgressSelectorMode: config.ModePod, PluginsDir: dir}})
	r := &rig{New(live, t.TempDir(), slog.New(slog.DiscardHandler)), t, dir, live}
	r.loader.builtinBinary = func(mode sdk.Mode) ([]byte, error) { return w.Answering(sdk.Direct(string(mode))).Binary(), nil }
	t.Cleanup(r.Close)
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) write(file string, binary []byte) {
	r.t.Helper()
	path := filepath.Join(r.dir, file)
	r.must(os.MkdirAll(filepath.Dir(path), 0o755))
	r.must(os.WriteFile(path, binary, 0o644))
}

// configure lists one module under policies, as SIGHUP would.
func (r *rig) configure(name string, edit func(*config.Policy)) {
	options, next := config.DefaultPolicy(), *r.live.Current()
	edit(&options)
	next.Policies = map[string]config.Policy{name: options}
	r.live.Apply(&next)
}

// state is the verdict on one request, and each custom module's state.
func (r *rig) state() string {
	verdict := r.Decide(sdktest.To("192.0.2.7:443"))
	text := verdict.String()
	if verdict.Err != nil {
		text = "503 " + verdict.Err.Error()
	}
	for _, s := range r.Status() {
		if !strings.HasPrefix(s.Name, builtinPrefix) {
			text += fmt.Sprintf(" [%s %s]", s.Name, s.State)
		}
	}
	return text
}

func (r *rig) want(parts ...string) {
	r.t.Helper()
	for _, part := range parts {
		if got := r.state(); !strings.Contains(got, part) {
			r.t.Fatalf("got %q, want %q in it", got, part)
		}
	}
}

func (r *rig) await(want string) {
	r.t.Helper()
	r.eventually(want, r.state)
}

func (r *rig) eventually(want string, get func() string) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); get() != want; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("got %q, want %q", get(), want)
		}
	}
}

func (r *rig) watch() {
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	watching.Go(func() { r.Watch(ctx) })
	r.t.Cleanup(func() { cancel(); watching.Wait() })
}

func denying(reason string) []byte { return w.Answering(sdk.Deny(reason)).Binary() }

func defaults(*config.Policy) {}

func TestFirstAnswerInFileNameOrderStands(t *testing.T) {
	r := newRig(t)
	r.write("a.wasm", denying("a"))
	r.write("a-b.wasm", denying("a-b"))
	r.write("0.wasm", w.Module{}.Binary())
	for _, scrap := range []string{".0.wasm", "._0.wasm", "0.wasm~", "0.wasm.tmp", "README.md", "sub/0.wasm"} {
		r.write(scrap, []byte("not a module"))
	}
	r.Reload()
	r.await("deny: a-b [0 active] [a-b active] [a active]")

	before := r.Status()[0].Calls()
	verdict, steps := r.Explain(sdktest.To("192.0.2.7:443"))
	if verdict.Module != "a-b" || len(steps) != 2 || steps[0].Module != "0" || r.Status()[0].Calls() != before {
		t.Errorf("explained as %+v, %+v", verdict, steps)
	}
}

func TestEveryWayOfChangingTheDirectoryIsFollowed(t *testing.T) {
	r := newRig(t)
	r.watch()
	r.await("direct: pod")
	path := filepath.Join(r.dir, "guard.wasm")

	r.write("guard.wasm", denying("v1"))
	r.await("deny: v1 [guard active]")

	r.write("new.tmp", denying("v2"))
	r.must(os.Rename(filepath.Join(r.dir, "new.tmp"), path))
	r.await("deny: v2 [guard active]")

	r.must(os.Remove(path))
	r.must(os.Symlink("..data/guard.wasm", path))
	for _, version := range []string{"v3", "v4"} {
		r.write(".."+version+"/guard.wasm", denying(version))
		r.must(os.Symlink(".."+version, filepath.Join(r.dir, "..data_tmp")))
		r.must(os.Rename(filepath.Join(r.dir, "..data_tmp"), filepath.Join(r.dir, "..data")))
		r.await("deny: " + version + " [guard active]")
	}

	// As cp -p leaves it: the same inode, size and time, in a folder that is not watched.
	info, err := os.Stat(path)
	r.must(err)
	r.write("..v4/guard.wasm", denying("v5"))
	r.must(os.Chtimes(path, info.ModTime(), info.ModTime()))
	r.await("deny: v5 [guard active]")

	r.must(os.RemoveAll(r.dir))
	r.await("direct: pod")
}

func TestAGuardOutlastsAMomentWithoutItsFile(t *testing.T) {
	r := newRig(t)
	r.write("guard.wasm", denying("v1"))
	r.Reload()
	r.must(os.Remove(filepath.Join(r.dir, "guard.wasm")))
	r.Reload()
	r.want("deny: v1")
}

func TestABadFileChangesNothing(t *testing.T) {
	r := newRig(t)
	r.write("guard.wasm", denying("v1"))
	r.Reload()
	whole := denying("v2")
	r.write("guard.wasm", whole[:len(whole)/2])
	r.write("another.wasm", []byte("<html>"))
	r.must(syscall.Mkfifo(filepath.Join(r.dir, "pipe.wasm"), 0o600))
	r.must(os.Symlink("nowhere", filepath.Join(r.dir, "link.wasm")))
	r.Reload()
	r.await("deny: v1 [another rejected] [guard stale] [link rejected] [pipe rejected]")

	r.configure("guard", func(p *config.Policy) { p.Mode = config.PolicyMonitor })
	r.want("direct: pod", "[guard stale]")

	r.write("guard.wasm", whole)
	r.configure("guard", defaults)
	r.want("deny: v2", "[guard active]")
}

func TestAGuardThatCannotRunFailsAsConfigured(t *testing.T) {
	r := newRig(t)
	r.write("guard.wasm", []byte("bad at start"))
	r.Reload()
	r.want("503 policy guard failed: it is not a WASM module", "[guard failed]")
	r.write("guard.wasm", []byte("still bad"))
	r.Reload()
	r.want("503 policy guard failed")

	r.configure("guard", func(p *config.Policy) { p.OnFailure = config.FailPass })
	r.want("direct: pod [guard failed]")
	r.configure("guard", func(p *config.Policy) { p.Mode = config.PolicyMonitor })
	r.want("direct: pod [guard failed]")

	r.write("guard.wasm", w.Module{}.Binary())
	r.configure("other", defaults)
	r.want("503 policy other failed", "other.wasm is missing", "[guard active]")
	for _, item := range r.health(t.Context()) {
		if item.Gates || item.Healthy != (item.Name != "other") {
			t.Errorf("health: %+v", item)
		}
	}
}

func TestRemovingAListedModuleFailsClosed(t *testing.T) {
	r := newRig(t)
	r.write("guard.wasm", denying("v1"))
	r.configure("guard", defaults)
	r.watch()
	r.must(os.Remove(filepath.Join(r.dir, "guard.wasm")))
	r.await("503 policy guard failed: its file " + filepath.Join(r.dir, "guard.wasm") + " is missing; put it there, or remove the entry from policies [guard failed]")
}

func TestAnUnreadableDirectoryFailsClosedOnlyAtStart(t *testing.T) {
	r := newRig(t)
	r.must(os.WriteFile(r.dir, nil, 0o644))
	r.Reload()
	r.want("503 policy plugins-dir/ failed", "not a directory")

	r.must(os.Remove(r.dir))
	r.write("guard.wasm", denying("v1"))
	r.Reload()
	r.await("deny: v1 [guard active]")

	for i := range maxFiles {
		r.write(fmt.Sprint(i, ".wasm"), nil)
	}
	r.Reload()
	r.await("deny: v1 [guard active]")
	if item := r.health(t.Context())[0]; item.Healthy || !strings.Contains(item.Detail, "the limit is 64") {
		t.Errorf("health: %+v", item)
	}
}

func TestAPinAdmitsOneFile(t *testing.T) {
	r := newRig(t)
	pin := func(binary []byte) { r.configure("guard", func(p *config.Policy) { p.SHA256 = sandbox.Sum(binary) }) }
	r.write("guard.wasm", denying("v1"))
	pin(denying("v2"))
	r.want("503", "not the pinned one")
	pin(denying("v1"))
	r.want("deny: v1")
	r.write("guard.wasm", denying("v2"))
	r.Reload()
	r.want("deny: v1 [guard stale]")
	pin(denying("v2"))
	r.want("deny: v2 [guard active]")
}

func TestOptionsAndModeReachTheRuntime(t *testing.T) {
	r := newRig(t)
	r.write("spin.wasm", w.Module{Decide: w.Spin + w.Pass, Pages: 32}.Binary())
	r.configure("spin", func(p *config.Policy) { p.MemoryLimit = 1 << 20 })
	r.want("memory-limit of 1Mi")
	for _, timeout := range []time.Duration{3 * time.Millisecond, 7 * time.Millisecond} {
		r.configure("spin", func(p *config.Policy) { p.Timeout = timeout })
		r.want("503 policy spin failed: it ran past its timeout of " + timeout.String())
	}
	r.configure("spin", func(p *config.Policy) { p.Settings = []byte(`{"a":1}`) })
	r.want("timeout of 7ms [spin stale]")

	r.configure("spin", func(p *config.Policy) { p.Timeout, p.OnFailure = time.Millisecond, config.FailPass })
	next := *r.live.Current()
	next.EgressSelectorMode = config.ModeCluster
	r.live.Apply(&next)
	r.want("direct: cluster [spin active]")
}

func TestAGuardIsToldTheModeThatWillRoute(t *testing.T) {
	r := newRig(t)
	// Without a time, the mode ends the request. It becomes the reason.
	m := w.Answering(sdk.Deny("???"))
	m.Decide = w.Const(int32(len(m.Data)-3)) + w.Const(w.BufferAddress-3) + w.Argument + "\x6a" + w.Const(3) + "\xfc\x0a\x00\x00" + m.Decide
	r.write("guard.wasm", m.Binary())
	r.Reload()
	if got := r.Decide(&sdk.Request{Mode: sdk.ModeDisabled}).Reason; got != "pod" {
		t.Errorf("the guard saw the mode %q", got)
	}
}

func TestMonitoredAnswersAreCountedAndExported(t *testing.T) {
	r := newRig(t)
	r.write("guard\xff\n.wasm", w.Module{}.Binary())
	r.write("guard.wasm", denying("v1"))
	r.configure("guard", func(p *config.Policy) { p.Mode = config.PolicyMonitor })
	r.want("direct: pod")
	r.eventually("1", func() string { return fmt.Sprint(r.Status()[0].Calls()) })
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collector{r.Chain})
	families, err := registry.Gather()
	r.must(err)
	var counted []string
	for _, family := range families {
		for _, m := range family.GetMetric() {
			if l := m.GetLabel(); family.GetName() == "postern_policy_decisions_total" && m.GetCounter().GetValue() == 1 {
				counted = append(counted, l[2].GetValue()+" "+l[1].GetValue()+" "+l[0].GetValue())
			}
		}
	}
	if got, want := strings.Join(counted, ", "), "guard monitor deny, builtin/pod enforce direct, guard?  enforce pass"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNoDecisionFailsDuringReloads(t *testing.T) {
	r := newRig(t)
	r.write("guard.wasm", denying("0"))
	r.Reload()
	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	for range 2 {
		callers.Go(func() {
			for request := sdktest.To("192.0.2.7:443"); ctx.Err() == nil; {
				if verdict := r.Decide(request); verdict.Err != nil || verdict.Module != "guard" {
					t.Errorf("got %+v", verdict)
					return
				}
			}
		})
	}
	for i := range 30 {
		r.write("guard.wasm", denying(fmt.Sprint(i)))
		r.Reload()
	}
	stop()
	callers.Wait()
	if cached, _ := os.ReadDir(r.loader.cacheDir); len(cached) != 2 {
		t.Errorf("the cache holds %d modules, and the chain 2", len(cached))
	}
	r.Close()
	r.want("503 the server is stopping")
}
