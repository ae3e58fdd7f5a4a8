package tunnel_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/tunnel/tunneltest"
)

// openBoth returns an echo stream on the session, and one on a lane.
func (r *rig) openBoth(t *testing.T) []*tunnel.Stream {
	address := target(t, echo)
	quiet, bulk := r.dial(t, address), r.dial(t, address)
	ping(t, quiet)
	pushUntilMoved(t, bulk, bulk)
	return []*tunnel.Stream{quiet, bulk}
}

func (r *rig) awaitLoss(t *testing.T) {
	t.Helper()
	eventually(t, "the server misses the agent", func() bool { return len(r.Agents()) == 0 })
	tunneltest.AwaitSessions(t, r.agent, 0)
}

func wantCut(t *testing.T, streams []*tunnel.Stream, words string) {
	t.Helper()
	for _, s := range streams {
		// A lane may hear from the agent first.
		if _, err := io.ReadAll(s); !errors.Is(err, tunnel.ErrCut) || !s.Moved() && !strings.Contains(err.Error(), words) {
			t.Errorf("the stream ended with %v, want it cut with %q", err, words)
		}
	}
}

func TestStreamsOutliveAnOutageThatDialsLearnOf(t *testing.T) {
	for name, silently := range map[string]bool{"silent": true, "reset": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, registry := newRig(t, tunnel.Limits{Heartbeat: 400 * time.Millisecond, DialWait: time.Millisecond}), prometheus.NewRegistry()
			must(t, r.Register(registry))
			streams := r.openBoth(t)
			heal := r.relay.fail(silently)
			var echoes sync.WaitGroup
			for i, s := range streams {
				echoes.Go(func() {
					defer s.Close()
					if err := echoWhole(s, noiseBytes(byte(i), 3<<20), 1); err != nil {
						t.Error(err)
					}
				})
			}
			r.awaitLoss(t)
			if err := <-r.dialLater(t.Context(), "forbidden:1"); !errors.Is(err, tunnel.ErrNoAgent) {
				t.Errorf("a dial during the outage got %v", err)
			}
			heal()
			echoes.Wait()
			r.awaitIdle(t)
			if resumes := sum(t, registry, "postern_tunnel_resumes_total"); resumes == 0 {
				t.Error("no resumption was counted")
			}
			eventually(t, "nothing is kept", func() bool { return tunnel.Unacknowledged(r.Server, r.agent) == 0 })
		})
	}
}

// The cuts fall in handshakes, in TLS records, in moves and at the streams' ends.
func TestNoByteIsLostOrRepeatedWhereverConnectionsAreCut(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			r, address := newRig(t, tunnel.Limits{}), target(t, echo)
			random, cuts := rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, 1))
			var streams []duplex
			for i := range 12 {
				if i%2 == 0 {
					c, _ := r.splice(t, address)
					streams = append(streams, c)
				} else {
					streams = append(streams, r.dial(t, address))
				}
			}
			pushUntilMoved(t, streams[1], streams[1].(*tunnel.Stream))
			var mu sync.Mutex
			lifetime := func() int64 {
				mu.Lock()
				defer mu.Unlock()
				return cuts.Int64N(8 << 10 << min(cuts.IntN(16), 8))
			}
			r.relay.lifetime.Store(&lifetime)
			for _, link := range r.relay.all() {
				link.left.Store(lifetime())
			}
			var echoes sync.WaitGroup
			for i, c := range streams {
				size := random.IntN(1 << (10 + random.IntN(10)))
				if i < 2 {
					size += 1 << 20
				}
				echoes.Go(func() {
					defer c.Close()
					if err := echoWhole(c, noiseBytes(byte(i), size), seed); err != nil {
						t.Error(err)
					}
				})
			}
			echoes.Wait()
			r.awaitIdle(t)
			if r.relay.count() < 4 {
				t.Errorf("only %d connections were made", r.relay.count())
			}
		})
	}
}

func TestLastBytesArriveThoughTheirSenderClosedDuringTheOutage(t *testing.T) {
	r, want := newRig(t, tunnel.Limits{}), noiseBytes(1, 5000)
	got := make(chan []byte, 2)
	address := target(t, func(c *net.TCPConn) {
		data, err := io.ReadAll(c)
		if err != nil {
			t.Error(err)
		}
		got <- bytes.TrimLeft(data, "\x00")
	})
	quiet, bulk := r.dial(t, address), r.dial(t, address)
	eventually(t, "the stream moves", func() bool {
		_, err := bulk.Write(make([]byte, 256<<10))
		must(t, err)
		return bulk.Moved()
	})
	eventually(t, "the lane has room", func() bool { return tunnel.Unacknowledged(r.Server, r.agent) < 1000 })
	heal := r.relay.fail(false)
	r.awaitLoss(t)
	for _, s := range []*tunnel.Stream{quiet, bulk} {
		_, err := s.Write(want)
		must(t, err)
		s.Close()
	}
	heal()
	for range 2 {
		if data := <-got; !bytes.Equal(data, want) {
			t.Errorf("the target read %d of %d bytes", len(data), len(want))
		}
	}
	r.awaitIdle(t)
}

func TestStreamsThatCannotResumeAreCutAndHoldNothing(t *testing.T) {
	short := 50 * time.Millisecond
	for name, test := range map[string]struct {
		server time.Duration
		agent  *time.Duration
		then   func(*testing.T, *rig)
		words  string
	}{
		"the server's time is up": {server: short, words: "tunnel-resume-timeout"},
		"the agent's time is up":  {agent: &short, words: "tunnel-resume-timeout"},
		"the node is evicted":     {words: "revoked", then: func(_ *testing.T, r *rig) { r.Evict(node, "revoked"); r.stopAgent() }},
		"the server stops":        {words: "stopping", then: func(t *testing.T, r *rig) { go r.Close(t.Context()); r.stopAgent() }},
		"the agent restarts": {words: "replaced", then: func(t *testing.T, r *rig) {
			r.stopAgent()
			tunneltest.Run(t, tunnel.NewClient(tunneltest.Options(node, r.address)))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, tunnel.Limits{Resume: test.server, ServerDrain: time.Hour}, drainFor(time.Hour),
				func(o *tunnel.ClientOptions) { o.ResumeTimeout = test.agent })
			streams := r.openBoth(t)
			r.relay.fail(false)
			if r.awaitLoss(t); test.then != nil {
				test.then(t, r)
			}
			wantCut(t, streams, test.words)
			eventually(t, "nothing is kept", func() bool { return tunnel.Unacknowledged(r.Server, r.agent) == 0 })
		})
	}
}

func TestAgentResetsItsTargetsWhenTheServerHasRestarted(t *testing.T) {
	r, seen := newRig(t, tunnel.Limits{}), make(chan error, 1)
	ping(t, r.dial(t, target(t, func(c *net.TCPConn) {
		_, err := io.Copy(plain{c}, plain{c})
		seen <- err
	})))
	heal := r.relay.fail(false)
	_, restarted, _ := newServer(t, "one", tunnel.Limits{})
	r.relay.mu.Lock()
	r.relay.backends = []string{restarted}
	r.relay.mu.Unlock()
	heal()
	if err := <-seen; err == nil {
		t.Error("the target saw a clean end")
	}
}

func TestAnotherNodeCannotResumeWithTheRightSecret(t *testing.T) {
	var name atomic.Value
	name.Store(node)
	r := newRig(t, tunnel.Limits{}, func(o *tunnel.ClientOptions) {
		o.Header = func() http.Header { return tunneltest.Options(name.Load().(string)).Header() }
	})
	r.openBoth(t)
	heal := r.relay.fail(false)
	r.awaitLoss(t)
	name.Store("other")
	heal()
	tunneltest.AwaitSessions(t, r.agent, 1)
	streams, _, _ := r.Held()
	if agents := r.Agents(); len(agents) != 1 || agents[0].Node != "other" || agents[0].Streams != 0 || streams != 2 {
		t.Errorf("%d streams wait, beside the agents %+v", streams, agents)
	}
}

func TestSettingsThatChangedDuringAnOutageArrive(t *testing.T) {
	var mode atomic.Value
	r := newRig(t, tunnel.Limits{}, func(o *tunnel.ClientOptions) { o.OnSettings = func(s tunnel.Settings) { mode.Store(s.Mode) } })
	heal := r.relay.fail(false)
	r.awaitLoss(t)
	r.Announce(tunnel.Settings{Mode: "cluster"})
	heal()
	eventually(t, "the agent has the new mode", func() bool { return mode.Load() == "cluster" })
}

func TestQuietLaneKeepsSending(t *testing.T) {
	r := newRig(t, tunnel.Limits{Heartbeat: 400 * time.Millisecond})
	bulk := r.openBoth(t)[1]
	lane := r.relay.link(1)
	for range 4 {
		left := lane.left.Load()
		eventually(t, "the lane carries a heartbeat", func() bool { return lane.left.Load() < left })
	}
	ping(t, bulk)
}

func TestLaneThatAloneGoesSilentIsReplaced(t *testing.T) {
	r := newRig(t, tunnel.Limits{Heartbeat: 200 * time.Millisecond})
	bulk := r.openBoth(t)[1]
	r.relay.link(1).muted.Store(true)
	ping(t, bulk)
}

// A TLS record costs 22 bytes, so these are three records: the agent's beat, a ping and its answer.
func TestIdleSessionSendsThreeBytesInTwoHeartbeats(t *testing.T) {
	const heartbeat, beats = 500 * time.Millisecond, 8
	r := newRig(t, tunnel.Limits{Heartbeat: heartbeat})
	eventually(t, "the handshake is acknowledged", func() bool { return tunnel.Unacknowledged(r.Server, r.agent) == 0 })
	session, began := r.relay.link(0), time.Now()
	session.left.Store(math.MaxInt64)
	eventually(t, "some heartbeats have passed", func() bool { return math.MaxInt64-session.left.Load() >= beats/2*3*23 })
	if took := time.Since(began); took < (beats-3)*heartbeat {
		t.Errorf("the bytes of %d heartbeats were sent in %v", beats, took)
	}
}
