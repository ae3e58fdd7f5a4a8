package tunnel_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/tunnel/tunneltest"
)

func countDials(n *atomic.Int32) func(*tunnel.ClientOptions) {
	return func(o *tunnel.ClientOptions) {
		dial := o.Dial
		o.Dial = func(ctx context.Context, target tunnel.Target) (net.Conn, error) {
			n.Add(1)
			return dial(ctx, target)
		}
	}
}

func drainFor(d time.Duration) func(*tunnel.ClientOptions) {
	return func(o *tunnel.ClientOptions) { o.Drain = d }
}

func TestSilentLinkIsNoticedAtBothEndsAndReplaced(t *testing.T) {
	for name, limits := range map[string]tunnel.Limits{"old agent": {OldAgent: true}, "no resumption": {Resume: -1}, "too late to resume": {Resume: time.Millisecond}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			limits.Heartbeat = 300 * time.Millisecond
			silentLinkIsReplaced(t, newRig(t, limits))
		})
	}
}

func silentLinkIsReplaced(t *testing.T, r *rig) {
	address := target(t, echo)
	s := r.dial(t, address)
	var blocked atomic.Bool
	blocked.Store(true)
	r.relay.setGate(func() bool { return !blocked.Load() })
	r.relay.link(0).muted.Store(true)

	if _, err := io.ReadAll(s); !errors.Is(err, tunnel.ErrCut) || !strings.Contains(err.Error(), "heartbeats") {
		t.Errorf("the stream ended with %v", err)
	}
	tunneltest.AwaitSessions(t, r.agent, 0)
	blocked.Store(false)
	tunneltest.AwaitSessions(t, r.agent, 1)
	ping(t, r.dial(t, address))
}

func TestReconnectionReplacesTheStaleSessionAndTakesOverItsDials(t *testing.T) {
	r := newRig(t, tunnel.Limits{Heartbeat: time.Hour, DialTimeout: time.Hour})
	stale := r.relay.link(0)
	stale.muted.Store(true)
	swallowed := r.dialLater(t.Context(), target(t, echo))
	eventually(t, "the dial is sent", func() bool { streams, _, _ := r.Held(); return streams == 1 })
	stale.front.Close() // only the agent learns of the break
	must(t, <-swallowed)
}

func TestNewestAgentTakesNewDialsAndTheOlderKeepsItsStreams(t *testing.T) {
	var older, newer atomic.Int32
	r, address := newRig(t, tunnel.Limits{Heartbeat: time.Hour}, countDials(&older)), target(t, echo)
	kept := r.dial(t, address)
	_, stopNewer := r.addAgent(t, countDials(&newer))
	ping(t, r.dial(t, address))
	pushUntilMoved(t, kept, kept)
	if older.Load() != 1 || newer.Load() != 1 {
		t.Errorf("the older agent dialled %d times and the newer %d, want once each", older.Load(), newer.Load())
	}
	stopNewer()
	ping(t, r.dial(t, address))
	ping(t, kept)
}

func TestNoDialFailsWhileAgentsAreReplaced(t *testing.T) {
	for name, surge := range map[string]bool{"new one first": true, "old one first": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			noTimeouts := tunnel.Limits{DialTimeout: time.Hour, DialWait: time.Hour}
			r, address := newRig(t, noTimeouts, drainFor(10*time.Second)), target(t, echo)
			var calls atomic.Int32
			var callers sync.WaitGroup
			ctx, cancel := context.WithCancel(t.Context())
			for range 3 {
				callers.Go(func() {
					for pace := time.Tick(2 * time.Millisecond); ctx.Err() == nil; <-pace {
						s, err := r.Dial(t.Context(), node, tunnel.Target{Address: address})
						if err == nil {
							err = echoWhole(s, []byte("call"), 0)
							s.Close()
						}
						if calls.Add(1); err != nil {
							t.Error(err)
						}
					}
				})
			}
			stop := r.stopAgent
			for round := range int32(10) {
				eventually(t, "calls are made", func() bool { return calls.Load() > 100*(round+1) })
				if !surge {
					stop()
				}
				_, next := r.addAgent(t, drainFor(10*time.Second))
				stop()
				stop = next
			}
			cancel()
			callers.Wait()
		})
	}
}

func TestDrainingAgentServesItsStreamsAndStopsWhenTheyEnd(t *testing.T) {
	r, address := newRig(t, tunnel.Limits{}, drainFor(time.Hour)), target(t, echo)
	s := r.dial(t, address)
	stopped := make(chan struct{})
	go func() { r.stopAgent(); close(stopped) }()
	eventually(t, "the server hears of the drain", func() bool { agent, _ := r.Agent(node); return agent.Draining })
	must(t, <-r.dialLater(t.Context(), address))
	must(t, echoWhole(s, noiseBytes(1, 2<<20), 1))
	s.Close()
	<-stopped
}

func TestDrainEndsInTimeThoughAStreamStaysOpen(t *testing.T) {
	r := newRig(t, tunnel.Limits{}, drainFor(50*time.Millisecond))
	s := r.dial(t, target(t, echo))
	r.stopAgent()
	if _, err := io.ReadAll(s); !errors.Is(err, tunnel.ErrCut) {
		t.Errorf("the stream ended with %v", err)
	}
}

func TestStoppingServerLetsAStreamFinish(t *testing.T) {
	r := newRig(t, tunnel.Limits{ServerDrain: time.Hour})
	s, changed, closed := r.dial(t, target(t, echo)), r.Changed(), make(chan struct{})
	go func() { r.Close(t.Context()); close(closed) }()
	<-changed
	must(t, echoWhole(s, noiseBytes(1, 1<<20), 1))
	s.Close()
	<-closed
	tunneltest.AwaitSessions(t, r.agent, 0)
}

func TestEvictionEndsSessionsAndLanes(t *testing.T) {
	r := newRig(t, tunnel.Limits{})
	s := r.dial(t, target(t, echo))
	pushUntilMoved(t, s, s)
	r.relay.setGate(func() bool { return false })
	r.Evict(node, "its Node was deleted")
	if _, err := io.ReadAll(s); !errors.Is(err, tunnel.ErrCut) || !strings.Contains(err.Error(), "its Node was deleted") {
		t.Errorf("the stream ended with %v", err)
	}
	tunneltest.AwaitSessions(t, r.agent, 0)
	if r.Expected(node) {
		t.Error("an evicted node is waited for")
	}
}

func TestEvictionDuringTheHandshakeIsNotMissed(t *testing.T) {
	var server *tunnel.Server
	var evicted atomic.Bool
	server = tunnel.NewServer("one", func(*http.Request) (string, error) {
		if evicted.Swap(true) {
			return "", errors.New("deleted")
		}
		server.Evict(node, "deleted")
		return node, nil
	}, slog.New(slog.DiscardHandler))
	address, _ := tunneltest.Serve(t, server, "127.0.0.1:0")
	options, rejected := tunneltest.Options(node, address), make(chan error, 100)
	options.OnRejected = func(err error) { rejected <- err }
	tunneltest.Run(t, tunnel.NewClient(options))
	if err := <-rejected; !strings.Contains(err.Error(), "401: deleted") {
		t.Errorf("the agent was told %v", err)
	}
	eventually(t, "the session is gone", func() bool { return len(server.Agents()) == 0 })
}

func TestPassingFaultOfTheAuthenticatorIsNoRejection(t *testing.T) {
	var asked atomic.Int32
	server := tunnel.NewServer("one", func(*http.Request) (string, error) {
		if asked.Add(1) == 1 {
			return "", fmt.Errorf("the datastore is down: %w", tunnel.ErrTryLater)
		}
		return node, nil
	}, slog.New(slog.DiscardHandler))
	address, _ := tunneltest.Serve(t, server, "127.0.0.1:0")
	options := tunneltest.Options(node, address)
	options.OnRejected = func(err error) { t.Error("rejected:", err) }
	agent := tunnel.NewClient(options)
	tunneltest.Run(t, agent)
	tunneltest.AwaitSessions(t, agent, 1)
}

func TestSettingsArriveWithTheSessionAndAtEachChange(t *testing.T) {
	server, address, _ := newServer(t, "one", tunnel.Limits{})
	want := tunnel.Settings{Mode: "pod", ClusterCIDRs: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}}
	server.Announce(want)
	var got atomic.Pointer[tunnel.Settings]
	options := tunneltest.Options(node, address)
	options.OnSettings = func(s tunnel.Settings) { got.Store(&s) }
	agent := tunnel.NewClient(options)
	tunneltest.Run(t, agent)
	tunneltest.AwaitSessions(t, agent, 1)
	if !reflect.DeepEqual(got.Load(), &want) {
		t.Fatalf("at the handshake: %+v", got.Load())
	}

	// Large enough to take several messages, and often enough for one to overtake another.
	for i := range 3000 {
		want.ClusterCIDRs = append(want.ClusterCIDRs, netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 0}), 24))
	}
	for i := range 20 {
		want.Mode = fmt.Sprint("mode-", i)
		server.Announce(want)
	}
	eventually(t, "the last settings stand", func() bool { return reflect.DeepEqual(got.Load(), &want) })
	if info, _ := server.Agent(node); info.Mode != want.Mode {
		t.Errorf("the server reports mode %q", info.Mode)
	}
}

// fleet is several servers that list one another.
type fleet struct {
	servers []*tunnel.Server
	infos   []tunnel.ServerInfo
	stops   []func()
}

func newFleet(t *testing.T, n int) *fleet {
	f := &fleet{}
	for i := range n {
		id := fmt.Sprint("server-", i)
		server, address, stop := newServer(t, id, tunnel.Limits{})
		f.servers, f.stops = append(f.servers, server), append(f.stops, stop)
		f.infos = append(f.infos, tunnel.ServerInfo{ID: id, Address: address})
	}
	return f
}

func (f *fleet) announce(infos []tunnel.ServerInfo) {
	for _, server := range f.servers {
		server.Announce(tunnel.Settings{Servers: infos})
	}
}

func TestAgentToldOfOneServerFollowsThemAll(t *testing.T) {
	f := newFleet(t, 3)
	f.announce(f.infos[:2])
	agent := tunnel.NewClient(tunneltest.Options(node, f.infos[0].Address))
	tunneltest.Run(t, agent)
	tunneltest.AwaitSessions(t, agent, 2)
	f.stops[0]()
	tunneltest.AwaitSessions(t, agent, 1)
	f.announce(f.infos[1:])
	tunneltest.AwaitSessions(t, agent, 2)
	if got := agent.Connected(); !reflect.DeepEqual(got, f.infos[1:]) {
		t.Errorf("connected to %v", got)
	}
}

func TestAgentStartsFromKnownServersWhenItsSeedIsDown(t *testing.T) {
	options := tunneltest.Options(node, closedPort(t))
	options.Known = newFleet(t, 1).infos
	agent := tunnel.NewClient(options)
	tunneltest.Run(t, agent)
	tunneltest.AwaitSessions(t, agent, 1)
}

func TestAgentFindsEveryServerBehindABalancerAndSoDoItsLanes(t *testing.T) {
	f := newFleet(t, 3)
	balancer := newRelay(t, f.infos[0].Address, f.infos[1].Address, f.infos[2].Address)
	f.announce([]tunnel.ServerInfo{{ID: f.infos[0].ID}, {ID: f.infos[1].ID, Address: closedPort(t)}, {ID: f.infos[2].ID}})
	agent := tunnel.NewClient(tunneltest.Options(node, balancer.address))
	tunneltest.Run(t, agent)
	tunneltest.AwaitSessions(t, agent, 3)
	for _, server := range f.servers {
		s := (&rig{Server: server}).dial(t, target(t, echo))
		pushUntilMoved(t, s, s)
	}
}

func TestTwoAddressesOfOneServerYieldOneSession(t *testing.T) {
	f := newFleet(t, 1)
	f.announce(append(f.infos, tunnel.ServerInfo{ID: "absent"}))
	registry := prometheus.NewRegistry()
	must(t, f.servers[0].Register(registry))
	other := newRelay(t, f.infos[0].Address)
	tunneltest.Run(t, tunnel.NewClient(tunneltest.Options(node, f.infos[0].Address, other.address)))
	eventually(t, "the agent has looked for the absent server a few times", func() bool { return other.count() > 3 })
	if agents, ended := sum(t, registry, "postern_tunnel_agents"), sum(t, registry, "postern_tunnel_sessions_ended_total"); agents != 1 || ended != 0 {
		t.Errorf("%v agents, %v sessions ended", agents, ended)
	}
}

func TestMetricsAndAgentInfoCountAStream(t *testing.T) {
	r, registry := newRig(t, tunnel.Limits{}), prometheus.NewRegistry()
	must(t, r.Register(registry))
	s := r.dial(t, target(t, echo))
	pushUntilMoved(t, s, s)
	sent, received := s.Traffic()
	for name, want := range map[string]int64{
		"postern_tunnel_streams": 1, "postern_tunnel_lanes": 1, "postern_tunnel_moves_total": 1, "postern_tunnel_bytes_total": sent + received,
	} {
		if got := sum(t, registry, name); got != float64(want) {
			t.Errorf("%s is %v, want %d", name, got, want)
		}
	}
	if agents := r.Agents(); len(agents) != 1 || agents[0].Node != node || agents[0].Streams != 1 || agents[0].RTT <= 0 || agents[0].Version == "" {
		t.Errorf("agents: %+v", agents)
	}
}

func sum(t *testing.T, registry *prometheus.Registry, name string) (total float64) {
	families, err := registry.Gather()
	must(t, err)
	for _, family := range families {
		if family.GetName() == name {
			for _, metric := range family.GetMetric() {
				total += metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
			return total
		}
	}
	t.Fatalf("no metric %s", name)
	return 0
}
