package manifests

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

// Servers edit, roll back and restart at random. No restart may change what is in force, and no two servers may take turns.
func TestTheCopyThatWasWrittenLastStaysInForce(t *testing.T) {
	servers := []string{"a", "b", "c"}
	for seed := range uint64(200) {
		random, clock := rand.New(rand.NewPCG(seed, 0)), time.Unix(1000, 0)
		var r record
		copies, want := map[string]version{}, ""
		for step := range 30 {
			server := servers[random.IntN(len(servers))]
			switch clock = clock.Add(time.Second); {
			case random.IntN(2) == 0:
				copies[server] = version{fmt.Sprint(random.IntN(4)), clock}
				want = copies[server].hash
			case len(r.Servers) > 0 && r.Servers[0] == server:
				// A rollback that keeps an old file's time.
				copies[server] = version{fmt.Sprint("old", step), time.Unix(1, 0)}
				want = copies[server].hash
			}
			for _, i := range append(random.Perm(len(servers)), random.Perm(len(servers))...) {
				if v, has := copies[servers[i]]; has && r.admits(servers[i], v, servers) == nil {
					r = r.applying(servers[i], v, nil)
				}
			}
			if r.Hash != want {
				t.Fatalf("seed %d, step %d: %q is in force, not %q, with %v", seed, step, r.Hash, want, copies)
			}
		}
	}
}

func TestAnotherServersDisableHoldsUntilThatServerIsGone(t *testing.T) {
	r := record{DisabledBy: "a", Modified: time.Unix(10, 0)}
	for _, c := range []struct {
		live     []string
		modified int64
		want     string
	}{{[]string{"a", "b"}, 11, "server a has it in disable"}, {[]string{"b"}, 10, "touch it"}, {[]string{"b"}, 11, "<nil>"}} {
		if got := fmt.Sprint(r.admits("b", version{"h", time.Unix(c.modified, 0)}, c.live)); !strings.Contains(got, c.want) {
			t.Errorf("%+v: %s", c, got)
		}
	}
}

func TestAnotherSpellingIsTheSameObject(t *testing.T) {
	was := ref{"autoscaling/v1", "HorizontalPodAutoscaler", "", "web"}
	for _, c := range []struct {
		now              ref
		namespaced, want bool
	}{
		{ref{"autoscaling/v2", was.Kind, "default", "web"}, true, true},
		{ref{was.APIVersion, was.Kind, "shop", "web"}, true, false},
		{ref{was.APIVersion, was.Kind, "shop", "web"}, false, true},
		{ref{"other.example/v1", was.Kind, "", "web"}, true, false},
	} {
		if was.same(c.now, c.namespaced) != c.want {
			t.Errorf("%+v", c)
		}
	}
}
