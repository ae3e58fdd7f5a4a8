package health

import (
	"context"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
)

func fixed(name string, items ...Item) Check {
	return Check{name, func(context.Context) []Item { return items }}
}

func TestOnlyGatingItemsMakeAProcessUnready(t *testing.T) {
	for name, c := range map[string]struct {
		checks   []Check
		healthy  bool
		blockers []string
	}{
		"all well":      {[]Check{fixed("etcd", Item{Healthy: true, Gates: true}), fixed("agents")}, true, nil},
		"an agent away": {[]Check{fixed("etcd", Item{Healthy: true, Gates: true}), fixed("agents", Item{})}, false, nil},
		"no quorum":     {[]Check{fixed("etcd", Item{Gates: true}), fixed("agents", Item{})}, false, []string{"etcd"}},
		"a shared name": {[]Check{fixed("etcd", Item{Gates: true}), fixed("agents"), fixed("etcd", Item{Healthy: true})}, false, []string{"etcd"}},
	} {
		m := NewMonitor()
		m.Run(c.checks)
		r := m.Report()
		if r.Healthy != c.healthy || r.Ready != (c.blockers == nil) || !slices.Equal(r.Blockers(), c.blockers) || len(r.Checks) != 2 {
			t.Errorf("%s: %+v", name, r)
		}
	}
}

func TestNeitherAStartingNorAStoppingProcessIsReady(t *testing.T) {
	m := NewMonitor()
	before := m.Recent()
	m.Run(nil)
	during := m.Recent()
	m.Stop()
	if after := m.Recent(); before.Ready || !during.Ready || after.Ready {
		t.Errorf("ready was %v, %v, %v", before.Ready, during.Ready, after.Ready)
	}
}

func TestAHungCheckIsReportedAndNotCalledAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		release := make(chan struct{})
		defer close(release)
		m := NewMonitor()
		m.Run([]Check{fixed("etcd", Item{Healthy: true, Gates: true}), {"snapshots", func(context.Context) []Item {
			if calls.Add(1) > 1 {
				<-release
			}
			return []Item{{Healthy: true}}
		}}})
		for range 10 {
			m.Recent()
		}
		for range 3 {
			if r := m.Report(); r.Healthy || !r.Ready || !r.Checks[0].Healthy {
				t.Errorf("got %+v, want ready with only snapshots failing", r)
			}
		}
		if calls.Load() != 2 {
			t.Errorf("the check was called %d times", calls.Load())
		}
	})
}

func TestSystemdHearsReadyOnlyOnceTheGatesAreOpen(t *testing.T) {
	path := filepath.Join(t.TempDir(), "n")
	systemd, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	defer systemd.Close()
	t.Setenv("NOTIFY_SOCKET", path)
	expect := func(want string) {
		t.Helper()
		buffer := make([]byte, 256)
		_ = systemd.SetReadDeadline(time.Now().Add(time.Minute))
		if n, err := systemd.Read(buffer); err != nil || string(buffer[:n]) != want {
			t.Fatalf("got %q, %v; want %q", buffer[:n], err, want)
		}
	}
	var up atomic.Bool
	check := Check{"tunnel", func(context.Context) []Item { return []Item{{Healthy: up.Load(), Gates: true}} }}
	app := fxtest.New(t, fx.NopLogger, Module, fx.Supply(slog.New(slog.DiscardHandler)), fx.Provide(func() Out { return Out{Check: check} }), Ready)
	app.RequireStart()
	expect("STATUS=Not ready: tunnel")
	up.Store(true)
	expect("STATUS=Healthy")
	expect("READY=1")
	app.RequireStop()
	expect("STOPPING=1")
}
