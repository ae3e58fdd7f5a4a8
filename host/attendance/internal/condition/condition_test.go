package condition

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/tunnel"
)

type fakeSessions struct {
	held   map[string]bool
	losses map[string]tunnel.Loss
}

func (f fakeSessions) Agent(node string) (tunnel.AgentInfo, bool) {
	return tunnel.AgentInfo{}, f.held[node]
}
func (f fakeSessions) RecentLoss(node string) tunnel.Loss { return f.losses[node] }

// A fleet runs trackers and decide on a clock of its own.
type fleet struct {
	now        time.Time
	nodes      map[string]bool
	servers    []*server
	conditions map[string]corev1.NodeCondition
	writes     int
}

type server struct {
	fakeSessions
	name    string
	tracker *tracker // nil while it is down
}

// newFleet has every node connected to every server.
func newFleet(nodes int, servers ...string) *fleet {
	f := &fleet{now: time.Unix(1e9, 0), nodes: map[string]bool{}, conditions: map[string]corev1.NodeCondition{}}
	for i := range nodes {
		f.nodes[fmt.Sprint("shop-", i)] = true
	}
	for _, name := range servers {
		s := &server{name: name}
		f.servers = append(f.servers, f.restart(s))
		for node := range f.nodes {
			s.held[node] = true
		}
	}
	f.pass(time.Second)
	f.now, f.writes = f.now.Add(time.Hour), 0
	return f
}

func (f *fleet) restart(s *server) *server {
	s.fakeSessions, s.tracker = fakeSessions{map[string]bool{}, map[string]tunnel.Loss{}}, newTracker(f.now)
	return s
}

func (f *fleet) pass(d time.Duration) {
	for end := f.now.Add(d); f.now.Before(end); f.now = f.now.Add(reportEvery) {
		var reports []report
		for _, s := range f.servers {
			if s.tracker != nil {
				s.tracker.observe(f.now, f.nodes, s)
				reports = append(reports, report{s.name, s.tracker.states})
			}
		}
		for node := range f.nodes {
			if want, change := decide(f.now, node, f.conditions[node], reports); change {
				f.conditions[node] = want
				f.writes++
			}
		}
	}
}

func (f *fleet) expect(t *testing.T, node, want string, writes int) {
	t.Helper()
	c := f.conditions[node]
	if got := fmt.Sprint(c.Status, " ", c.Reason, ": ", c.Message); !strings.HasPrefix(got, want) || c.Message == "" || f.writes != writes {
		t.Fatalf("after %d writes %s has %q; want %q after %d", f.writes, node, got, want, writes)
	}
}

func TestARestartWritesOnlyTheNodesThatDoNotReturn(t *testing.T) {
	const nodes, perSecond = 5000, 50
	for _, servers := range [][]string{{"a"}, {"a", "b"}} {
		f := newFleet(nodes, servers...)
		a := f.restart(f.servers[0])
		f.pass(startGrace - 2*time.Second)
		for i, n := range rand.New(rand.NewPCG(1, 2)).Perm(nodes - 1) {
			if a.held[fmt.Sprint("shop-", n+1)] = true; i%perSecond == 0 {
				f.pass(time.Second)
			}
		}
		f.expect(t, "shop-0", "True Connected", 0)
		f.pass(grace + time.Second)
		f.expect(t, "shop-0", map[int]string{1: "False NoAgent", 2: "True PartlyConnected: The agent has no tunnel to a,"}[len(servers)], 1)
	}
}

func TestALossIsWrittenOnceWithItsCause(t *testing.T) {
	for loss, reason := range map[tunnel.Loss]string{
		0: "ConnectionLost", tunnel.LossBroken: "ConnectionLost", tunnel.LossSilent: "LinkSilent", tunnel.LossStopped: "AgentStopped", tunnel.LossEvicted: "Evicted",
	} {
		f := newFleet(2, "a", "b")
		hold := func(held bool) {
			// Servers do not notice at the same moment.
			for _, s := range f.servers {
				s.held["shop-0"], s.losses["shop-0"] = held, loss
				f.pass(2 * time.Second)
			}
		}
		for range 5 {
			hold(false)
			f.pass(grace - 4*time.Second)
			hold(true)
			f.pass(time.Second)
		}
		f.expect(t, "shop-0", "True Connected", 0)
		hold(false)
		f.pass(grace + time.Second)
		f.expect(t, "shop-0", "False "+reason, 1)

		// Servers that start afterwards know no cause, and keep the one that was written.
		for _, s := range f.servers {
			f.restart(s).held["shop-1"] = true
		}
		f.pass(maxGrace)
		f.expect(t, "shop-0", "False "+reason, 1)
		hold(true)
		f.pass(maxGrace)
		f.expect(t, "shop-0", "True Connected", 2)
	}
}

func TestANodeIsCutOffOnlyIfNoServerHasIt(t *testing.T) {
	f := newFleet(1, "a", "b", "c")
	a, b, c := f.servers[0], f.servers[1], f.servers[2]
	c.tracker = nil
	f.pass(maxGrace)
	f.expect(t, "shop-0", "True Connected", 0)
	a.held["shop-0"] = false
	f.pass(maxGrace)
	f.expect(t, "shop-0", "True PartlyConnected: The agent has no tunnel to a,", 1)
	f.restart(a)
	f.pass(maxGrace)
	f.restart(b)
	f.pass(startGrace)
	f.expect(t, "shop-0", "True PartlyConnected", 1)
	f.pass(time.Second)
	f.expect(t, "shop-0", "False NoAgent", 2)
}

func TestAFlappingNodeDoesNotHideAnother(t *testing.T) {
	f := newFleet(2, "a")
	a := f.servers[0]
	a.held["shop-0"] = false
	for range (sameOutage + grace + 3*time.Second) / time.Second {
		a.held["shop-1"] = !a.held["shop-1"]
		f.pass(time.Second)
	}
	f.expect(t, "shop-0", "False", 1)
}

func TestADeletedNodeIsForgotten(t *testing.T) {
	f := newFleet(1, "a")
	a := f.servers[0]
	a.held["shop-0"] = false
	f.pass(time.Second)
	clear(f.nodes)
	if f.pass(time.Second); len(a.tracker.states)+len(a.tracker.missing) > 0 {
		t.Errorf("the tracker keeps %+v", a.tracker)
	}
}
