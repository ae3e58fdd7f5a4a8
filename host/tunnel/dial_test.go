package tunnel_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/tunnel"
)

// scripted is an agent's dialer that does what the target's host name says.
type scripted struct {
	hanging, cancelled chan struct{}
}

func newScripted() *scripted {
	return &scripted{hanging: make(chan struct{}, 100), cancelled: make(chan struct{}, 100)}
}

func (s *scripted) install(o *tunnel.ClientOptions) {
	dial := o.Dial
	o.Dial = func(ctx context.Context, target tunnel.Target) (net.Conn, error) {
		switch host, _, _ := net.SplitHostPort(target.Address); host {
		case "forbidden":
			return nil, fmt.Errorf("%w: kubelet is %t", tunnel.ErrRefused, target.Kubelet)
		case "slow":
			return nil, os.ErrDeadlineExceeded
		case "rude":
			return nil, errors.New("a\r\nX-Forged: \x1b[2J" + strings.Repeat("z", 100_000))
		case "hang":
			s.hanging <- struct{}{}
			<-ctx.Done()
			s.cancelled <- struct{}{}
			return nil, ctx.Err()
		}
		return dial(ctx, target)
	}
}

// dialLater returns where the dial's error will arrive.
func (r *rig) dialLater(ctx context.Context, address string) <-chan error {
	result := make(chan error, 1)
	go func() {
		s, err := r.Dial(ctx, node, tunnel.Target{Address: address})
		if err == nil {
			s.Close()
		}
		result <- err
	}()
	return result
}

func closedPort(t *testing.T) string {
	// The local port of a live connection refuses others, and no other test can take it.
	c, err := net.Dial("tcp", target(t, echo))
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return c.LocalAddr().String()
}

func TestFailedDialNamesItsCauseAndSparesOtherStreams(t *testing.T) {
	r := newRig(t, tunnel.Limits{}, newScripted().install)
	bystander := r.dial(t, target(t, echo))
	for _, test := range []struct {
		node   string
		target tunnel.Target
		cause  error
		words  string
	}{
		{node, tunnel.Target{Address: "forbidden:22"}, tunnel.ErrRefused, "agent edge refused forbidden:22: kubelet is false"},
		{node, tunnel.Target{Address: "forbidden:22", Kubelet: true}, tunnel.ErrRefused, "kubelet is true"},
		{node, tunnel.Target{Address: closedPort(t)}, tunnel.ErrDialFailed, "connection refused"},
		{node, tunnel.Target{Address: "slow:1"}, tunnel.ErrTimeout, "agent edge timed out dialing slow:1"},
		{node, tunnel.Target{Address: "rude:1"}, tunnel.ErrDialFailed, "a  X-Forged: ?[2J"},
		{node, tunnel.Target{Address: strings.Repeat("x", 300) + ":1"}, tunnel.ErrDialFailed, "longer than"},
		{"stranger", tunnel.Target{Address: "forbidden:22"}, tunnel.ErrNoAgent, "node stranger"},
	} {
		_, err := r.Dial(t.Context(), test.node, test.target)
		if !errors.Is(err, test.cause) || !strings.Contains(err.Error(), test.words) || len(err.Error()) > 1000 {
			t.Errorf("%+v: got %.1100v, want %v with %q", test.target, err, test.cause, test.words)
		}
	}
	ping(t, bystander)
	bystander.Close()
	r.awaitIdle(t)
}

func TestHangingDialDelaysNoOtherAndIsCancelledOnTheAgent(t *testing.T) {
	script := newScripted()
	r := newRig(t, tunnel.Limits{DialTimeout: time.Hour}, script.install)
	ctx, cancel := context.WithCancel(t.Context())
	result := r.dialLater(ctx, "hang:1")
	<-script.hanging
	ping(t, r.dial(t, target(t, echo)))
	cancel()
	if err := <-result; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	<-script.cancelled
}

func TestDialTimesOutByItsContextOrByItself(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	for ctx, timeout := range map[context.Context]time.Duration{ctx: time.Hour, t.Context(): 50 * time.Millisecond} {
		r := newRig(t, tunnel.Limits{DialTimeout: timeout}, newScripted().install)
		if err := <-r.dialLater(ctx, "hang:1"); !errors.Is(err, tunnel.ErrTimeout) {
			t.Errorf("got %v", err)
		}
		r.awaitIdle(t)
	}
}

func TestAgentLostMidDialFailsWithoutWaitingForIt(t *testing.T) {
	script := newScripted()
	r := newRig(t, tunnel.Limits{DialTimeout: time.Hour, DialWait: time.Hour}, script.install)
	result := r.dialLater(t.Context(), "hang:1")
	<-script.hanging
	eventually(t, "the dial is too old to have crossed the session's end", tunnel.PastCrossing(r.Server, node))
	r.relay.setGate(func() bool { return false })
	r.relay.link(0).cut()
	if err := <-result; !errors.Is(err, tunnel.ErrNoAgent) || !strings.Contains(err.Error(), "during the dial") {
		t.Errorf("got %v", err)
	}
}

func TestDialWaitsForAnAgentThatIsComingBack(t *testing.T) {
	r := newRig(t, tunnel.Limits{DialTimeout: time.Hour, DialWait: time.Hour})
	r.stopAgent()
	eventually(t, "the agent is gone", func() bool { return len(r.Agents()) == 0 })
	result := r.dialLater(t.Context(), target(t, echo))
	if !r.Expected(node) || r.Expected("stranger") {
		t.Errorf("expected: the lost agent %t, a stranger %t", r.Expected(node), r.Expected("stranger"))
	}
	r.addAgent(t)
	must(t, <-result)

	if r.Start(); !r.Expected("stranger") {
		t.Error("a server that has just started does not expect every agent")
	}
}

func TestDialGivesUpOnAnAgentThatStaysAway(t *testing.T) {
	r := newRig(t, tunnel.Limits{DialWait: 100 * time.Millisecond})
	r.stopAgent()
	if err := <-r.dialLater(t.Context(), "forbidden:1"); !errors.Is(err, tunnel.ErrNoAgent) {
		t.Errorf("got %v", err)
	}
}

func TestStreamsAreLimited(t *testing.T) {
	r, address := newRig(t, tunnel.Limits{Streams: 2}), target(t, echo)
	first := r.dial(t, address)
	r.dial(t, address)
	if err := <-r.dialLater(t.Context(), address); !errors.Is(err, tunnel.ErrLimit) {
		t.Fatalf("a third stream got %v", err)
	}
	first.Close()
	eventually(t, "there is room again", func() bool { return <-r.dialLater(t.Context(), address) == nil })
}

func TestOneBlackHoleCannotUseUpThePendingDials(t *testing.T) {
	script := newScripted()
	r := newRig(t, tunnel.Limits{PendingDials: 3, PendingPerTarget: 2, DialTimeout: time.Hour}, script.install)
	hang := func(address string) {
		r.dialLater(t.Context(), address)
		<-script.hanging
	}
	hang("hang:1")
	hang("hang:1")
	if err := <-r.dialLater(t.Context(), "hang:1"); !errors.Is(err, tunnel.ErrLimit) {
		t.Errorf("a third dial to one address got %v", err)
	}
	must(t, <-r.dialLater(t.Context(), target(t, echo)))
	hang("hang:2")
	if err := <-r.dialLater(t.Context(), "hang:3"); !errors.Is(err, tunnel.ErrLimit) {
		t.Errorf("a fourth dial got %v", err)
	}
}
