//go:build linux

package policy

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/postern-project/postern/host/policy"
	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
	"github.com/postern-project/postern/sdk"
)

// The subtests share a chain, so they take turns.
func TestRunningServer(t *testing.T) {
	t.Parallel()
	c := startCluster(t, nil)
	for _, step := range []struct {
		name string
		run  func(*testing.T, *cluster)
	}{
		{"SuggestedSettingsAdmitWhatWasSeen", suggestedSettingsAdmitWhatWasSeen},
		{"ModulesComeAndGoWithoutDisturbingTraffic", modulesComeAndGo},
		{"MisbehaviourFollowsOnFailure", misbehaviourFollowsOnFailure},
		{"CostlyModulesAreRefused", costlyModulesAreRefused},
		{"MonitorModeCountsAndBadSettingsAreRefused", monitorAndSettings},
		{"ReloadsLeaveMemoryFlat", reloadsLeaveMemoryFlat},
		{"OnlySignedModulesLoad", onlySignedModulesLoad},
	} {
		t.Run(step.name, func(t *testing.T) {
			c.reset(t)
			step.run(t, c)
		})
	}
}

// Tiny modules keep the compiler's speed, which bench-policy measures, out of this.
func modulesComeAndGo(t *testing.T, c *cluster) {
	stream, err := c.route(guardedPort).Open(traffic.Echo)
	must(t, err)
	defer stream.Close()
	ctx, stop := context.WithCancel(t.Context())
	var dialling sync.WaitGroup
	defer dialling.Wait()
	defer stop()
	dialling.Go(func() {
		for pace := time.Tick(5 * time.Millisecond); ctx.Err() == nil; <-pace {
			if err := c.route(openPort).Try(); err != nil {
				t.Errorf("a dial failed: %v", err)
				return
			}
		}
	})
	version := func(name string) []byte { return w.AnsweringPort(guardedPort, sdk.Deny(name)).Binary() }
	decides := func(name string) {
		t.Helper()
		lab.Within(t, 5*time.Second, name+" to decide", func() error { return refused(c.route(guardedPort), "403", "policy guard", name) })
	}

	c.copyIn(t, "guard", version("the first"))
	decides("the first")
	c.copyIn(t, "guard", version("the second"))
	decides("the second")

	whole := read(t, modulePath(t, "metadata-guard"))
	c.copyIn(t, "guard", whole[:len(whole)/2])
	c.WaitLog(t, "Policy not replaced", "policy=guard", "damaged or incomplete")
	c.copyIn(t, "another", []byte("<html>404</html>"))
	c.WaitLog(t, "Policy not loaded", "policy=another", "not a WASM module")
	decides("the second")
	if chain := c.list(t); chain["guard"].State != policy.StateStale || chain["another"].State != policy.StateRejected {
		t.Errorf("got %+v", chain)
	}
	c.Host.Postern(t, "status").Fails(t, "stale: it is damaged")

	// As the kubelet updates a mounted ConfigMap.
	for i, name := range []string{"the third", "the fourth"} {
		dir := fmt.Sprint("..", i)
		must(t, os.Mkdir(c.file(dir), 0o755))
		c.copyIn(t, dir+"/guard", version(name))
		for link, target := range map[string]string{"..data": dir, "guard.wasm": "..data/guard.wasm"} {
			must(t, os.Symlink(target, c.file("..new")))
			must(t, os.Rename(c.file("..new"), c.file(link)))
		}
		decides(name)
	}

	must(t, os.Remove(c.file("guard.wasm")))
	lab.Within(t, 5*time.Second, "the guard to go", c.route(guardedPort).Try)
	must(t, traffic.Ping(stream, []byte("still here")))
}

func misbehaviourFollowsOnFailure(t *testing.T, c *cluster) {
	causes := map[int]string{
		9001: "ran past its timeout of 500ms",
		9002: "crashed: panic: out of ideas",
		9003: "", // of memory, stack or time, whichever ends first
		9004: "reached its memory-limit of 24Mi",
		9005: `"Not A Node" is not a node's name`,
		9006: "ran past its timeout",
	}
	const options = "policies:\n  unruly:\n    timeout: 500ms\n    memory-limit: 24Mi\n"
	c.install(t, "unruly", read(t, modulePath(t, "unruly")))
	c.configure(t, options)
	for port, cause := range causes {
		must(t, refused(c.route(port), "503", "policy unruly failed", cause))
		must(t, c.route(openPort).Try())
	}
	c.Kubectl(t, "get", "--raw", "/api/v1/namespaces/default/pods/web:9002/proxy/").Fails(t, "policy unruly failed", "out of ideas")
	must(t, refused(c.route(9007), "403", "file false, network false, variables 0, clock true"))

	c.configure(t, options+"    on-failure: pass\n")
	before := c.list(t)["unruly"].Failures
	for port := range causes {
		must(t, c.route(port).Try())
	}
	if failures := c.list(t)["unruly"].Failures - before; failures != uint64(len(causes)) {
		t.Errorf("%d failures were counted, want %d", failures, len(causes))
	}
}

func costlyModulesAreRefused(t *testing.T, c *cluster) {
	modules := w.Oversized()
	modules["slow"], modules["large"] = w.SlowToCompile(), w.LargeToCompile()
	before := c.metric(t, "go_memstats_sys_bytes")
	for name, binary := range modules {
		c.copyIn(t, name, binary)
	}
	for name := range modules {
		c.WaitLog(t, "Policy not loaded", "policy="+name+" ", "would cost too much to compile")
	}
	c.WaitLog(t, "policy=slow", "of CPU time")
	c.WaitLog(t, "policy=large", "of memory")
	if grown := c.metric(t, "go_memstats_sys_bytes") - before; grown > 100<<20 {
		t.Errorf("the server took %.0f MiB more", grown/(1<<20))
	}
	must(t, c.route(openPort).Try())
}

func monitorAndSettings(t *testing.T, c *cluster) {
	configure := func(mode string, ports string) {
		t.Helper()
		c.configure(t, "policies:\n  allow-list:\n    mode: "+mode+"\n    settings:\n      rules: [{namespaces: [default], ports: "+ports+"}]\n")
	}
	configure("monitor", "9000")
	c.install(t, "allow-list", read(t, modulePath(t, "allow-list")))
	for range 3 {
		must(t, c.route(guardedPort).Try())
	}
	c.WaitLog(t, "monitor mode would have decided", "policy=allow-list", "deny: no rule allows pod default/web on port 9001")
	lab.Eventually(t, "three denials", func() error {
		if counted := c.metric(t, `postern_policy_decisions_total{action="deny",mode="monitor",module="allow-list"}`); counted != 3 {
			return fmt.Errorf("%v were counted", counted)
		}
		return nil
	})
	contains(t, strings.Join(strings.Fields(c.Host.Postern(t, "policy", "ls").OK(t)), " "),
		"allow-list active monitor deny "+c.list(t)["allow-list"].SHA256[:12]+" 0 0 0 3 0 0", "builtin/pod active")

	configure("enforce", "9000")
	must(t, refused(c.route(guardedPort), "403", "no rule allows"))

	configure("enforce", "[]")
	const words = "refuses its settings: rule 1 has an empty list of ports"
	c.WaitLog(t, "Policy not replaced", words)
	contains(t, c.Host.Postern(t, "policy", "ls").OK(t), "stale", words)
	must(t, c.route(openPort).Try())
	must(t, refused(c.route(guardedPort), "403"))
}

type footprint struct{ heapMiB, goroutines, descriptors, codeKiB, cached int }

func (c *cluster) footprint(t *testing.T) footprint {
	// Machine code is unmapped by finalizers, and pools are emptied in two steps.
	for range 3 {
		c.get(t, "/debug/pprof/heap?gc=1")
	}
	cached, err := os.ReadDir(c.Host.DataDir + "/server/policy-cache")
	must(t, err)
	return footprint{
		heapMiB:     int(c.metric(t, "go_memstats_heap_alloc_bytes")) >> 20,
		goroutines:  int(c.metric(t, "go_goroutines")),
		descriptors: int(c.metric(t, "process_open_fds")),
		codeKiB:     executableKiB(string(read(t, fmt.Sprintf("/proc/%d/maps", c.PID())))),
		cached:      len(cached),
	}
}

func executableKiB(maps string) (total int) {
	for line := range strings.Lines(maps) {
		var from, to uint64
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &access); err == nil && strings.Contains(access, "x") {
			total += int((to - from) >> 10)
		}
	}
	return total
}

func reloadsLeaveMemoryFlat(t *testing.T, c *cluster) {
	reload := func(i int) {
		// Each version holds 1 MiB, so a leak of one in twenty would show.
		m := w.AnsweringPort(guardedPort, sdk.Deny(fmt.Sprint("version ", i, ".")))
		m.Pages = 16
		c.copyIn(t, "guard", m.Binary())
		c.configure(t, "")
		must(t, refused(c.route(guardedPort), fmt.Sprint("version ", i, ".")))
	}
	reload(0)
	before := c.footprint(t)
	for i := 1; i <= 500; i++ {
		reload(i)
	}
	lab.Eventually(t, "memory to be as before", func() error {
		after := c.footprint(t)
		t.Logf("before %+v, after %+v", before, after)
		if after.heapMiB > before.heapMiB+10 || after.goroutines > before.goroutines+50 || after.descriptors > before.descriptors+50 ||
			after.codeKiB > before.codeKiB+200 || after.cached > before.cached {
			return fmt.Errorf("before %+v, after %+v", before, after)
		}
		return nil
	})
}
