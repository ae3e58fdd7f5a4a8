package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/sdk"
)

// inWorld runs test on a clock that moves only when everything waits, so that
// times are exact. No stream may be left open.
func inWorld(t *testing.T, test func(*testing.T, *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		test(t, w)
		time.Sleep(time.Hour)
		if open := w.streams.Load(); open != 0 {
			t.Errorf("%d streams were left open", open)
		}
	})
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func dialled(t *testing.T, w *world, want ...string) {
	t.Helper()
	if got := w.takeDials(); !slices.Equal(got, want) {
		t.Errorf("dialled %q, want %q", got, want)
	}
}

func always(d sdk.Decision) sdk.Policy { return func(*sdk.Request) sdk.Decision { return d } }

func TestChainSeesTheServiceAndThenItsEndpoint(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.self.NodeName = "b"
		w.addNode("b", "192.0.2.2", func(n *routes.Node) { n.PodCIDRs = []netip.Prefix{netip.MustParsePrefix("10.42.1.0/24")} })
		w.addService("web", "10.43.0.7", "10.42.1.5")
		route, _ := w.reach("[::ffff:10.43.0.7]:443")
		equal(t, "destination", route.Destination, Destination{Address: "10.42.1.5:8443", Kind: "pod", Node: "a", Pod: "ns/web-a", Service: "ns/web"})
		equal(t, "questions", len(w.requests), 2)
		want := sdk.Request{
			Host: "10.43.0.7", AskedPort: 443, IP: netip.MustParseAddr("10.43.0.7"), Port: 443, Kind: sdk.KindService,
			Service:      sdk.Service{Namespace: "ns", Name: "web", Labels: w.index.Service("ns", "web").Labels, PortName: "https"},
			ServerIsNode: true, Mode: sdk.ModePod, Time: time.Now(),
		}
		equal(t, "first question", w.requests[0], want)
		want.IP, want.Port, want.Kind, want.InClusterCIDR = netip.MustParseAddr("10.42.1.5"), 8443, sdk.KindPod, true
		want.Node = sdk.Node{Name: "a", Labels: w.index.Node("a").Labels, Connected: true, Responsive: true, TakesPodTraffic: true}
		want.CIDRNode = sdk.Node{Name: "b", Labels: w.index.Node("b").Labels, Connected: true, Responsive: true, TakesPodTraffic: true, Local: true}
		want.Pod = sdk.Pod{Namespace: "ns", Name: "web-a", Labels: sdk.NewLabels(map[string]string{"app": "web"}), ServiceAccount: "robot"}
		equal(t, "second question", w.requests[1], want)
	})
}

func TestNodeTakesPodTrafficByItsSessionOrItsLabel(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		takes := func(node string) bool { return w.nodeFacts(node, w.index.Node(node)).TakesPodTraffic }
		w.setAgent(tunnel.AgentInfo{Node: "b", Mode: "agent"})
		w.setAgent(tunnel.AgentInfo{Node: "unregistered", Mode: "cluster"})
		w.addNode("labelled", "192.0.2.3", func(n *routes.Node) { n.Labelled = true })
		equal(t, "a, b, unregistered, labelled", [4]bool{takes("a"), takes("b"), takes("unregistered"), takes("labelled")}, [4]bool{true, false, true, true})
	})
}

func TestOnlyANodesOwnAgentIsAskedForItsKubelet(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.reach("A:10250")
		w.reach("192.0.2.1:22")
		w.policy = always(sdk.Tunnel("b", ""))
		w.reach("a:10250")
		w.reach("printer.site:631")
		w.policy = always(sdk.Direct(""))
		w.reach("a:10250")
		w.reach("10.43.0.7:443")
		dialled(t, w, "a 192.0.2.1:10250 kubelet", "a 192.0.2.1:22", "b 192.0.2.1:10250", "b printer.site:631", "direct 192.0.2.1:10250", "direct 10.43.0.7:443")
	})
}

func TestNameCannotLeadAroundAPolicy(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		guarded := netip.MustParseAddr("203.0.113.9")
		w.policy = func(r *sdk.Request) sdk.Decision {
			if r.IP == guarded {
				return sdk.Deny("guarded")
			}
			return followFacts(r)
		}
		w.names = map[string][]string{"alias": {"::ffff:203.0.113.9"}, "mixed": {"203.0.113.9", "203.0.113.10"}, "pod.example.": {"10.42.1.5"}}
		for _, spelling := range []string{"alias:80", "ALIAS:80", "203.0.113.9.:80", "[::ffff:cb00:7109]:80"} {
			w.miss(spelling, ReasonPolicyDenied, "403 Forbidden: policy guard denied 203.0.113.9:80: guarded")
		}
		w.addService("manual", "10.43.0.8", guarded.String())
		w.miss("10.43.0.8:443", ReasonPolicyDenied)
		w.miss("nowhere:80", ReasonUnresolved, "502", "no such host")
		w.reach("mixed:80")
		w.reach("pod.example.:80")
		dialled(t, w, "direct 203.0.113.10:80", "a 10.42.1.5:80")
	})
}

func TestNothingIsDialledBeforeTheIndexHasSynced(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		synced := make(chan struct{})
		w.synced = synced
		equal(t, "wait", w.miss("198.51.100.1:443", ReasonNotReady, "503"), 5*time.Second)
		equal(t, "questions", len(w.requests), 0)
		time.AfterFunc(time.Second, func() {
			w.addPod("old", "b", "172.16.0.9")
			close(synced)
		})
		w.reach("172.16.0.9:80")
		dialled(t, w, "b 172.16.0.9:80")
	})
}

func TestConnectionWaitsForWhatTheIndexIsAboutToLearn(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		equal(t, "wait for a pod", w.miss("10.42.9.9:80", ReasonNoRoute, "502", "unknown pod"), 2*time.Second)
		time.AfterFunc(time.Second, func() { w.addPod("new", "b", "10.42.9.9") })
		_, took := w.reach("10.42.9.9:80")
		equal(t, "wait for a pod that comes", took.Truncate(100*time.Millisecond), time.Second)

		time.AfterFunc(100*time.Millisecond, func() { w.addService("new", "10.43.0.9") })
		time.AfterFunc(time.Second, func() { w.addService("new", "10.43.0.9", "10.42.1.5") })
		w.reach("10.43.0.9:443")
		dialled(t, w, "b 10.42.9.9:80", "a 10.42.1.5:8443")

		w.addService("empty", "10.43.0.10")
		w.miss("10.43.0.10:443", ReasonNoEndpoints, "502", "ns/empty")
		w.outcomes["direct 10.43.0.7:80"] = dialOutcome{err: syscall.ENETUNREACH}
		w.miss("10.43.0.7:80", ReasonDialFailed, "service ns/web has no TCP port 80")
	})
}

func TestChurnDoesNotMakeAWaitingConnectionSpin(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		go func() {
			for range 3000 {
				w.addPod("busy", "a", "10.42.1.9")
				time.Sleep(time.Millisecond)
			}
		}()
		w.miss("10.42.9.9:80", ReasonNoRoute)
		if asked := len(w.requests); asked < 5 || asked > 20 {
			t.Errorf("the chain was asked %d times in two seconds", asked)
		}
	})
}

func TestUnavailableWaitsLongerForAnAgentThatIsExpectedBack(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.policy = func(r *sdk.Request) sdk.Decision {
			if !r.Node.Connected {
				return sdk.Unavailable("no session")
			}
			return followFacts(r)
		}
		w.dropAgent("a")
		w.dropAgent("b")
		equal(t, "wait for b", w.miss("10.42.2.5:80", ReasonNoAgent, "502", "no agent is connected for node b"), 2*time.Second)
		time.AfterFunc(4*time.Second, func() { w.setAgent(tunnel.AgentInfo{Node: "a"}) })
		w.reach("10.42.1.5:80")
	})
}

func TestServiceSpreadsAndFollowsTheRanking(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		used := func() []string {
			for range 64 {
				w.reach("10.43.0.7:443")
			}
			return slices.Compact(slices.Sorted(slices.Values(w.takeDials())))
		}
		equal(t, "both responsive", fmt.Sprint(used()), "[a 10.42.1.5:8443 b 10.42.2.5:8443]")
		w.setAgent(tunnel.AgentInfo{Node: "a", Late: true})
		equal(t, "a is late", fmt.Sprint(used()), "[b 10.42.2.5:8443]")
		w.dropAgent("b")
		equal(t, "b is gone too", fmt.Sprint(used()), "[a 10.42.1.5:8443]")
	})
}

func TestServiceTriesTheNextEndpoint(t *testing.T) {
	for name, c := range map[string]struct {
		first, second dialOutcome
		winner        string
		took          time.Duration
	}{
		"refused":             {agentSays(tunnel.ErrDialFailed, ""), dialOutcome{}, "b", 0},
		"hanging":             {hangs, dialOutcome{}, "b", 500 * time.Millisecond},
		"slow, and no better": {dialOutcome{after: 6 * time.Second}, hangs, "a", 6 * time.Second},
		"both at once":        {dialOutcome{after: time.Second}, dialOutcome{after: 500 * time.Millisecond}, "", time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(t *testing.T, w *world) {
				w.setAgent(tunnel.AgentInfo{Node: "b", Draining: true}) // so that a is first
				w.outcomes["a 10.42.1.5:8443"], w.outcomes["b 10.42.2.5:8443"] = c.first, c.second
				route, took := w.reach("10.43.0.7:443")
				equal(t, "time", took, c.took)
				if c.winner != "" {
					equal(t, "agent", route.Agent, c.winner)
				}
			})
		})
	}
}

func TestFailedServiceNamesItsGravestCauseAndBoundsItsDials(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		var endpoints []string
		for i := range 100 {
			endpoints = append(endpoints, fmt.Sprint("198.51.100.", i))
			w.outcomes["direct "+endpoints[i]+":8443"] = dialOutcome{err: syscall.ECONNREFUSED}
		}
		w.addService("wide", "10.43.0.9", endpoints...)
		w.miss("10.43.0.9:443", ReasonDialFailed, "connection refused", "tried 16 of 100 endpoints of service ns/wide")
		w.policy = func(r *sdk.Request) sdk.Decision {
			if r.Kind != sdk.KindService && r.IP.String() != endpoints[7] {
				return sdk.Deny("")
			}
			return followFacts(r)
		}
		w.miss("10.43.0.9:443", ReasonDialFailed, endpoints[7], "tried 100 of 100")
	})
}

func TestTunnelToAnyNodeOfASelector(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		const printer = "192.168.50.9:631"
		w.addNode("absent", "192.0.2.3")
		agents := func(selector string) string {
			w.policy = always(sdk.TunnelAny(selector, ""))
			var used []string
			for range 64 {
				route, _ := w.reach(printer)
				used = append(used, route.Agent)
			}
			slices.Sort(used)
			return fmt.Sprint(slices.Compact(used))
		}
		equal(t, "spread", agents("site=lab"), "[a b]")
		equal(t, "selected", agents("name!=a"), "[b]")
		w.outcomes["b "+printer] = agentSays(tunnel.ErrRefused, "not in egress-allow")
		equal(t, "next after a refusal", agents("site=lab"), "[a]")
		w.outcomes["a "+printer] = w.outcomes["b "+printer]
		w.miss(printer, ReasonAgentRefused, "403", "not in egress-allow", "tried 2 of 2 connected nodes matching site=lab")

		w.policy = always(sdk.TunnelAny("name=absent", ""))
		w.miss(printer, ReasonNoAgent, "502", "any node matching name=absent")
		time.AfterFunc(3*time.Second, func() { w.setAgent(tunnel.AgentInfo{Node: "absent"}) })
		w.reach(printer)
	})
}

func TestFallbackIsTakenOnlyWhenAllowedAndTheTunnelIsUnusable(t *testing.T) {
	const target = "10.42.1.5:80"
	inWorld(t, func(t *testing.T, w *world) {
		w.policy = always(sdk.Tunnel("a", "").OrDirect())
		w.outcomes["a "+target] = agentSays(tunnel.ErrRefused, "")
		w.miss(target, ReasonAgentRefused)
		w.outcomes["a "+target] = agentSays(tunnel.ErrDialFailed, "")
		w.miss(target, ReasonDialFailed)
		dialled(t, w, "a "+target, "a "+target)

		w.outcomes["a "+target] = hangs
		route, took := w.reach(target)
		equal(t, "after a hang", fmt.Sprint(route.Way(), took), "direct (fallback)4s")
		w.dropAgent("a")
		route, took = w.reach(target)
		equal(t, "without an agent", fmt.Sprint(route.Way(), took), "direct (fallback)0s")
		w.policy = always(sdk.TunnelAny("name=nobody", "").OrDirect())
		w.outcomes["direct "+target] = dialOutcome{err: syscall.EHOSTUNREACH}
		w.miss(target, ReasonDialFailed, "no agent is connected", "as a fallback", "no route to host")
		equal(t, "counted", w.metric("postern_egress_fallbacks_total"), 3)
		equal(t, "logged", strings.Count(w.logged.String(), "falling back"), 3)

		w.takeDials()
		w.policy = followFacts
		w.miss(target, ReasonNoAgent, "node a", target)
		dialled(t, w)
	})
}

func TestFallbackThatLeadsNowhereStillWaitsForARestartingAgent(t *testing.T) {
	const target = "10.42.1.5:80"
	for _, direct := range []dialOutcome{hangs, {err: syscall.ENETUNREACH}} {
		inWorld(t, func(t *testing.T, w *world) {
			w.policy, w.outcomes["direct "+target] = always(sdk.Tunnel("a", "").OrDirect()), direct
			w.dropAgent("a")
			time.AfterFunc(2950*time.Millisecond, func() { w.setAgent(tunnel.AgentInfo{Node: "a"}) })
			route, took := w.reach(target)
			equal(t, "route", fmt.Sprint(route.Way(), " after ", took), "tunnel to a after 3s")
		})
	}
}

func TestSharedAddressIsRefusedWhereItsOwnerMatters(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.addNode("b", "192.0.2.1")
		w.miss("192.0.2.1:10250", ReasonAmbiguous, "502", "ambiguous", "a, b", "Hostname")
		w.reach("b:10250")
		equal(t, "status is healthy", w.report(t.Context())[1].Healthy, false)

		silent := func(n *routes.Node) { n.Silent = true }
		w.addNode("b", "192.0.2.1", silent)
		w.miss("192.0.2.1:10250", ReasonAmbiguous)
		w.dropAgent("b")
		w.reach("192.0.2.1:10250")
		equal(t, "status items", len(w.report(t.Context())), 1)

		w.addNode("b", "192.0.2.1")
		w.policy = func(r *sdk.Request) sdk.Decision {
			if r.Node.Name == "b" && r.Port == 22 {
				return sdk.Deny("not b")
			}
			return sdk.Direct("")
		}
		w.miss("192.0.2.1:22", ReasonPolicyDenied)
		w.reach("192.0.2.1:443")
		dialled(t, w, "b 192.0.2.1:10250 kubelet", "a 192.0.2.1:10250 kubelet", "direct 192.0.2.1:443")
	})
}

func TestEveryConnectionIsAnsweredWithinEightSeconds(t *testing.T) {
	for name, c := range map[string]struct {
		target string
		setUp  func(*world)
		says   string
	}{
		"direct":    {"198.51.100.1:443", func(w *world) { w.outcomes["direct 198.51.100.1:443"] = hangs }, "directly timed out"},
		"tunnelled": {"10.42.1.5:80", func(w *world) { w.outcomes["a 10.42.1.5:80"] = hangs }, "through agent a timed out"},
		"every endpoint": {"10.43.0.7:443", func(w *world) {
			w.outcomes["a 10.42.1.5:8443"], w.outcomes["b 10.42.2.5:8443"] = hangs, hangs
		}, "tried 2 of 2"},
		"the chain": {"10.42.1.5:80", func(w *world) {
			w.policy = func(r *sdk.Request) sdk.Decision { time.Sleep(time.Minute); return followFacts(r) }
		}, "asking the policies"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(t *testing.T, w *world) {
				synced := make(chan struct{})
				w.synced = synced
				time.AfterFunc(4*time.Second, func() { close(synced) })
				c.setUp(w)
				if took := w.miss(c.target, ReasonTimeout, "504", c.says); took >= 8*time.Second {
					t.Errorf("answered after %v", took)
				}
			})
		})
	}
}

func TestPolicyFailureDialsNothing(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.policy = always(sdk.Pass())
		w.miss("10.42.1.5:80", ReasonPolicyFailed, "503", "no policy decided")
		w.policy, w.broken = followFacts, errors.New("policy guard failed: it looped")
		w.miss("10.42.1.5:80", ReasonPolicyFailed, "503", "policy guard failed: it looped")
		dialled(t, w)
	})
}

func TestWaitingConnectionsAreLimitedAndCanBeCancelled(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.pendingLimit, w.outcomes["a 10.42.1.5:80"] = 3, hangs
		ctx, cancel := context.WithCancel(t.Context())
		for range 3 {
			go func() { _, _ = w.Dial(ctx, "test", "10.42.1.5:80") }()
		}
		synctest.Wait()
		equal(t, "wait past the limit", w.miss("10.42.2.5:80", ReasonOverloaded, "503"), 0)
		cancel()
		synctest.Wait()
		equal(t, "cancelled", w.metric("postern_egress_connections_total", "canceled"), 3)
		w.reach("10.42.2.5:80")
	})
}
