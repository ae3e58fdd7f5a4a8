package policy

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datastore/storetest"
	"github.com/postern-project/postern/host/policy/sandbox"
)

type pair struct{ self string }

func (p pair) Self() string { return p.self }
func (pair) Live() []string { return []string{"a", "b"} }

func (r *rig) join(client *clientv3.Client, name string) *cluster {
	c := newCluster(r.Chain, client, pair{name}, r.log)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	r.t.Cleanup(func() { cancel(); running.Wait() })
	revision, err := c.store.Histories.Load(ctx)
	r.must(err)
	running.Go(func() { c.store.Histories.Follow(ctx, revision) })
	running.Go(func() { c.reports.Follow(ctx, revision) })
	running.Go(func() { c.follow(ctx) })
	running.Go(func() { c.publish(ctx) })
	<-r.Loaded()
	return c
}

func TestInstalledModules(t *testing.T) {
	t.Parallel()
	etcd, ctx := storetest.Started(t, "a"), t.Context()
	a, b := newSerialRig(t), newSerialRig(t)
	b.write("guard.wasm", denying("the file"))
	viaA, viaB := a.join(etcd.Client(), "a"), b.join(etcd.Client(), "b")
	install := func(reason string, options map[string]string) (Rollout, error) {
		return viaA.install(ctx, InstallRequest{"guard", Artifact{Binary: denying(reason)}, options})
	}
	both := func(want string) func(Rollout, error) {
		return func(r Rollout, err error) {
			t.Helper()
			if a.must(err); fmt.Sprint(r.Servers) != "[{a true } {b true }]" {
				t.Fatalf("got %+v", r)
			}
			a.want(want)
			b.want(want)
		}
	}
	refused := func(words string) func(Rollout, error) {
		return func(_ Rollout, err error) { t.Helper(); storetest.Refused(t, err, words) }
	}
	differs := func(want string) {
		t.Helper()
		a.eventually(want, func() (got string) {
			for _, s := range a.withDifferences(a.Status(), viaA) {
				got += strings.Join(s.Differences, "")
			}
			return got
		})
	}

	differs("b runs sha256 " + short(sandbox.Sum(denying("the file"))))
	refused("no policy named")(viaA.rollback(ctx, RollbackRequest{Name: "guard"}))
	refused("cannot name a policy")(viaA.install(ctx, InstallRequest{Name: "builtin/pod"}))
	both("deny: v1")(install("v1", nil))
	differs("")
	refused("no earlier version")(viaB.rollback(ctx, RollbackRequest{Name: "guard"}))
	refused("takes no settings")(install("v2", map[string]string{"settings": `{"a":1}`}))
	if again, err := install("v1", nil); err != nil || !again.Unchanged || again.Version.Version != 1 {
		t.Errorf("got %+v, %v", again, err)
	}

	// Options outrank a server's own, carry over, can be dropped, and roll back.
	a.configure("guard", defaults)
	both("direct: pod")(install("v2", map[string]string{"mode": "monitor"}))
	both("direct: pod")(install("v3", nil))
	both("deny: v3")(install("v3", map[string]string{"mode": ""}))
	both("direct: pod")(viaB.rollback(ctx, RollbackRequest{Name: "guard"}))
	both("deny: v1")(viaB.rollback(ctx, RollbackRequest{Name: "guard", To: 1}))
	b.configure("guard", func(p *config.Policy) { p.OnFailure = config.FailPass })
	differs("b has other options or settings")

	// A server that refuses a version keeps the former, with the former's options.
	b.configure("guard", func(p *config.Policy) { p.SHA256 = sandbox.Sum(denying("v1")) })
	if r, err := install("v4", map[string]string{"mode": "monitor"}); err != nil || !strings.Contains(r.Servers[1].Problem, "not the pinned one") {
		t.Errorf("got %+v, %v", r, err)
	}
	b.want("deny: v1 [guard stale]")
	both("deny: v1 [guard active]")(viaA.rollback(ctx, RollbackRequest{Name: "guard"}))
	b.configure("guard", defaults)

	// A removal uncovers a file, and leaves no listed name missing.
	both("")(viaB.remove(ctx, RemoveRequest{Name: "guard"}))
	a.await("direct: pod")
	b.await("deny: the file [guard active]")
	both("deny: v1")(viaB.rollback(ctx, RollbackRequest{Name: "guard"}))
	refused("still lists guard")(viaA.remove(ctx, RemoveRequest{"guard", true}))
	a.configure("other", func(p *config.Policy) { p.Mode = config.PolicyMonitor })
	both("")(viaA.remove(ctx, RemoveRequest{"guard", true}))
	if versions, err := viaA.history(ctx, HistoryRequest{}); len(versions) > 0 || err != nil {
		t.Errorf("after a purge: %v, %v", versions, err)
	}
}
