//go:build linux

package datastore

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/integration/lab"
)

// writers create objects through every server, and note each that was acknowledged.
type writers struct {
	stop func()

	mu    sync.Mutex
	acked map[*lab.Server][]string
}

func startWriters(t *testing.T, servers []*lab.Server) *writers {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	w := &writers{acked: map[*lab.Server][]string{}, stop: func() { cancel(); running.Wait() }}
	t.Cleanup(w.stop)
	for _, s := range servers {
		api := s.Client(t).CoreV1().ConfigMaps(metav1.NamespaceDefault)
		running.Go(func() {
			for n := 0; background.Pause(ctx, 40*time.Millisecond); n++ {
				attempt, done := context.WithTimeout(ctx, 3*time.Second)
				name := fmt.Sprintf("%s-%d", s.Host.Name, n)
				_, err := api.Create(attempt, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
				if done(); err == nil {
					w.mu.Lock()
					w.acked[s] = append(w.acked[s], name)
					w.mu.Unlock()
				}
			}
		})
	}
	return w
}

func (w *writers) count(s *lab.Server) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.acked[s])
}

// waitProgress waits for ten more acknowledged writes through each of the servers.
func (w *writers) waitProgress(t *testing.T, servers ...*lab.Server) {
	t.Helper()
	for _, s := range servers {
		want := w.count(s) + 10
		lab.Eventually(t, "writes through "+s.Host.Name, func() error {
			if have := w.count(s); have < want {
				return fmt.Errorf("%d of %d", have, want)
			}
			return nil
		})
	}
}

// check needs the writers stopped.
func (w *writers) check(t *testing.T, s *lab.Server) {
	t.Helper()
	list, err := s.Client(t).CoreV1().ConfigMaps(metav1.NamespaceDefault).List(waitContext(t), metav1.ListOptions{})
	must(t, err)
	have := map[string]bool{}
	for _, object := range list.Items {
		have[object.Name] = true
	}
	acked := slices.Concat(slices.Collect(maps.Values(w.acked))...)
	if lost := slices.DeleteFunc(slices.Clone(acked), func(name string) bool { return have[name] }); len(lost) > 0 {
		t.Fatalf("%s has lost %d of %d acknowledged writes: %v", s.Host.Name, len(lost), len(acked), lost)
	}
	t.Logf("%s has all %d acknowledged writes", s.Host.Name, len(acked))
}

func leaderOf(t *testing.T, servers []*lab.Server) (leader *lab.Server, rest []*lab.Server) {
	t.Helper()
	lab.Eventually(t, "a leader", func() error {
		all := members(t, servers[0])
		i := slices.IndexFunc(all, func(m datastore.Member) bool { return m.Role == datastore.RoleLeader })
		if i < 0 {
			return fmt.Errorf("%+v", all)
		}
		leader, rest = servers[i], slices.Delete(slices.Clone(servers), i, i+1)
		return nil
	})
	return leader, rest
}

func TestNoAcknowledgedWriteIsLost(t *testing.T) {
	t.Parallel()
	servers := startCluster(t, lab.New(t).Host, bare, "a", "b", "c")
	w := startWriters(t, servers)
	w.waitProgress(t, servers...)

	leader, rest := leaderOf(t, servers)
	leader.Kill(t)
	w.waitProgress(t, rest...)
	leader.Restart(t)
	leader.WaitReady(t)
	w.waitProgress(t, leader)

	leader, rest = leaderOf(t, servers)
	heal := leader.Host.Isolate(t)
	w.waitProgress(t, rest...)
	lab.Eventually(t, "the server that is cut off to say so", func() error { return wantText(leader.Host.Postern(t, "status").Err(), "no quorum") })
	leader.Host.Postern(t, "etcd-snapshot", "save").OK(t)
	leader.WaitLog(t, "no quorum, so this snapshot may lack writes")
	heal()
	w.waitProgress(t, servers...)

	// With one follower cut off, every acknowledged write is in the log of the other. Then all die at once.
	leader, rest = leaderOf(t, servers)
	survivor, lost := rest[0], []*lab.Server{leader, rest[1]}
	heal = rest[1].Host.Isolate(t)
	w.waitProgress(t, leader, survivor)
	for _, s := range []*lab.Server{survivor, leader, rest[1]} {
		s.Kill(t)
	}
	w.stop()
	heal()

	t.Run("without a quorum a server explains, and still stops", func(t *testing.T) {
		// On a copy, so that the reset meets the data as the crash left it.
		survivor.Host.Run(t, "cp", "-a", survivor.Host.DataDir, "copy").OK(t)
		alone := survivor.Host.Start(t, with(survivor.Args, "--data-dir=copy")...)
		alone.WaitLog(t, "Waiting for a quorum", "--cluster-reset")
		survivor.Host.Run(t, lab.Postern.Path(t), "etcd-snapshot", "ls", "--data-dir=copy").OK(t)
		if code := alone.Stop(t); code != 0 || len(alone.Log().Lines("not clean")) > 0 {
			t.Fatalf("exit status %d:\n%s", code, alone.Log())
		}
	})
	t.Run("the other two recover them all", func(t *testing.T) {
		for _, s := range lost {
			s.Restart(t)
		}
		for _, s := range lost {
			w.check(t, s)
		}
		createMap(t, lost[0], "stale")
	})
	t.Run("a reset keeps them all, as a cluster of one", func(t *testing.T) {
		resetInIsolation(t, survivor, lost)
		heal := survivor.Host.Isolate(t)
		defer heal()
		survivor.Restart(t)
		w.check(t, survivor)
		waitVoters(t, survivor, survivor.Host.Name)
		createMap(t, survivor, "fresh")
	})
	t.Run("peers with the old data stop, and say what to do", func(t *testing.T) {
		advice := []string{"the cluster was reset on " + survivor.Host.Name, "to rejoin"}
		state := dirOf(lost[1].Host).Path("server", "db", "etcd", "postern.json")
		for _, s := range lost {
			refused(t, s, advice...)
		}
		// One that was down at the time finds out at its start.
		must(t, os.WriteFile(state, withoutField(t, state, "retired"), 0o600))
		lost[1].Restart(t)
		refused(t, lost[1], advice...)
		wantMaps(t, survivor, "fresh")
		waitVoters(t, survivor, survivor.Host.Name)
		// And neither serves again while the new cluster is down.
		survivor.Stop(t)
		lost[0].Restart(t)
		refused(t, lost[0], advice...)
	})
}

func withoutField(t *testing.T, path, field string) []byte {
	var fields map[string]json.RawMessage
	must(t, json.Unmarshal([]byte(readFile(t, path)), &fields))
	delete(fields, field)
	text, err := json.Marshal(fields)
	must(t, err)
	return text
}
