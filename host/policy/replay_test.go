package policy

import (
	"container/list"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/sandbox"
	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/sdktest"
)

func toPort(port uint16) *sdk.Request {
	r := sdktest.To(fmt.Sprint("192.0.2.7:", port))
	r.Time = time.Now()
	return r
}

func denyingPort(port uint16) []byte { return w.AnsweringPort(port, sdk.Deny("no")).Binary() }

func TestReplayTakesItsNamesPlaceInTheChain(t *testing.T) {
	r := newRig(t)
	r.write("b.wasm", denyingPort(1))
	r.write("d.wasm", denyingPort(2))
	r.Reload()
	for _, port := range []uint16{1, 2, 3, 3, 3} {
		r.Decide(toPort(port))
	}
	r.Explain(toPort(4))
	counted := r.Status()[0].Calls()
	for _, c := range []struct {
		name   string
		module w.Module
		want   string
	}{
		{"a", w.Answering(sdk.Tunnel("n", "")), "3 ×3: direct > tunnel n, 1 ×1: deny > tunnel n, 2 ×1: deny > tunnel n"},
		{"c", w.Answering(sdk.Tunnel("n", "")), "3 ×3: direct > tunnel n, 2 ×1: deny > tunnel n"},
		{"z", w.Answering(sdk.Deny("")), "3 ×3: direct > deny"},
		{"b", w.AnsweringPort(3, sdk.Deny("")), "3 ×3: direct > deny, 1 ×1: deny > direct"},
		{"z", w.Module{Decide: w.Unreachable}, "3 ×3: direct > fail"},
		{"a", w.Module{}, ""},
	} {
		recent, err := r.recentRequests(t.Context(), RecentRequest{c.name})
		r.must(err)
		module, err := sandbox.Load(t.Context(), c.module.Binary(), sandbox.Options{Timeout: time.Second, MemoryLimit: 1 << 20, Log: slog.New(slog.DiscardHandler)})
		r.must(err)
		replayed, err := recent.Replay(t.Context(), module)
		r.must(err)
		module.Close()
		var changes []string
		for _, change := range replayed.Changes {
			changes = append(changes, fmt.Sprintf("%s ×%d: %s > %s", strings.TrimPrefix(change.Target, "192.0.2.7:"), change.Count, change.Before.Route, change.After.Route))
		}
		if got := strings.Join(changes, ", "); got != c.want || replayed.Requests != 3 {
			t.Errorf("as %s, of %d: got %q, want %q", c.name, replayed.Requests, got, c.want)
		}
		if settings, leftOut, _ := recent.Suggest(false); leftOut != 2 || fmt.Sprint(settings) != "{[{[] map[] [192.0.2.7] [] [3]}]}" {
			t.Errorf("suggested %v, and left out %d", settings, leftOut)
		}
	}
	if r.Status()[0].Calls() != counted {
		t.Error("a replay was counted")
	}
}

func TestTheRecordIsBoundedAndKeepsWhatRecurs(t *testing.T) {
	for _, size := range []int{10, 10_000} {
		r := recent{byKey: map[uint64]*list.Element{}}
		facts := make([]byte, size)
		const added = maxRecent + 100
		for key := range uint64(added) {
			r.add(key+1, facts, time.Time{})
			r.add(0, facts, time.Time{})
		}
		all, dropped := r.list()
		if want := min(maxRecent, maxRecentBytes/size); len(all) != want || len(r.byKey) != want || int(dropped) != added+1-want || all[0].count != added || all[1].key != added {
			t.Errorf("of %d bytes, %d are kept and %d dropped", size, len(all), dropped)
		}
	}
}

func TestNoConnectionWaitsForAMonitoredModule(t *testing.T) {
	r := newRig(t)
	r.write("spin.wasm", w.Module{Decide: w.Spin + w.Pass}.Binary())
	r.configure("spin", func(p *config.Policy) { p.Mode = config.PolicyMonitor })
	// If each waited, these would take a quarter of an hour.
	for range 2 * maxBacklog {
		if verdict := r.Decide(toPort(1)); verdict.Action != sdk.ActionDirect {
			t.Fatalf("got %+v", verdict)
		}
	}
	if s := r.Status()[0]; s.Skipped < maxBacklog/2 || s.Skipped > maxBacklog {
		t.Errorf("it missed %d requests", s.Skipped)
	}
}

func TestOnlyAChangedModuleWithExistingCloseClosesConnections(t *testing.T) {
	r := newRig(t)
	check := func(when string, signalled bool, closed ...uint16) {
		t.Helper()
		if got := len(r.RecheckNeeded()) > 0; got != signalled {
			t.Errorf("%s: signalled %v", when, got)
		} else if got {
			<-r.RecheckNeeded()
		}
		for port := uint16(1); port <= 3; port++ {
			if verdict, mustClose := r.Recheck(toPort(port)); mustClose != slices.Contains(closed, port) || mustClose && verdict.Module != "b" {
				t.Errorf("%s, port %d: got %v, %+v", when, port, mustClose, verdict)
			}
		}
	}
	closing := func(p *config.Policy) { p.Existing = config.ExistingClose }
	r.write("a.wasm", denyingPort(1))
	r.write("b.wasm", denyingPort(2))
	r.Reload()
	check("by default", false)
	r.configure("b", closing)
	check("with the option", true, 2)
	r.write("a.wasm", denyingPort(3))
	r.Reload()
	check("when another changes", false, 2)
	r.write("b.wasm", denyingPort(3))
	r.Reload()
	check("when another denies first", true, 3)
	r.configure("b", func(p *config.Policy) { closing(p); p.Mode = config.PolicyMonitor })
	check("in monitor mode", false)
	r.write("b.wasm", w.Module{Decide: w.Unreachable}.Binary())
	r.configure("b", closing)
	check("when it fails", true)
}
