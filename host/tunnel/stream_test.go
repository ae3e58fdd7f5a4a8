package tunnel_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/postern-project/postern/host/tunnel"
)

type opener = func(*rig, string) (duplex, *tunnel.Stream)

// echoWhole sends data in pieces of random size and half-closes, while it reads the echo to its end.
func echoWhole(c duplex, data []byte, seed uint64) error {
	sent := make(chan error, 1)
	go func() {
		random := rand.New(rand.NewPCG(seed, 0))
		for rest := data; len(rest) > 0; {
			n, err := c.Write(rest[:min(len(rest), 1+random.IntN(1<<random.IntN(20)))])
			if err != nil {
				sent <- err
				return
			}
			rest = rest[n:]
		}
		sent <- c.CloseWrite()
	}()
	got, err := io.ReadAll(c)
	if err != nil || !bytes.Equal(got, data) {
		return fmt.Errorf("echo of %d bytes gave %d, equal %t, error %w", len(data), len(got), bytes.Equal(got, data), err)
	}
	return <-sent
}

// pushUntilMoved echoes data until the stream has a lane.
func pushUntilMoved(t *testing.T, c duplex, s *tunnel.Stream) {
	t.Helper()
	block := make([]byte, 32<<10)
	eventually(t, "the stream moves", func() bool {
		for range 8 {
			_, err := c.Write(block)
			must(t, err)
			_, err = io.ReadFull(c, block)
			must(t, err)
		}
		return s.Moved()
	})
}

// The sizes straddle the point where a stream moves, so ends fall on every step of a move.
func TestBytesArriveWholeAndInOrderBothWaysWhateverTheSize(t *testing.T) {
	eachAPI(t, func(t *testing.T, open opener) {
		r, address := newRig(t, tunnel.Limits{}), target(t, echo)
		random := rand.New(rand.NewPCG(1, 2))
		sizes := []int{0, 1, 64 << 10, 64<<10 + 1, 8 << 20}
		for range 24 {
			sizes = append(sizes, tunnel.BulkBytes/2+random.IntN(4*tunnel.BulkBytes))
		}
		var all sync.WaitGroup
		for i, size := range sizes {
			c, _ := open(r, address)
			all.Go(func() {
				defer c.Close()
				if err := echoWhole(c, noiseBytes(byte(i), size), uint64(i)); err != nil {
					t.Error(err)
				}
			})
		}
		all.Wait()
		r.awaitIdle(t)
	})
}

func TestQuietStreamStaysOnTheSessionAndBulkMoves(t *testing.T) {
	eachAPI(t, func(t *testing.T, open opener) {
		r := newRig(t, tunnel.Limits{})
		c, s := open(r, target(t, echo))
		for range 100 {
			ping(t, c)
		}
		if s.Moved() || r.relay.count() != 1 {
			t.Fatalf("after 800 bytes: moved %t, %d connections", s.Moved(), r.relay.count())
		}
		pushUntilMoved(t, c, s)
		ping(t, c)
		must(t, echoWhole(c, noiseBytes(1, 2<<20), 1))
		if r.relay.count() != 2 {
			t.Errorf("%d connections, want the session and one lane", r.relay.count())
		}
	})
}

func TestStreamStaysWhenNoLaneCanBeOpened(t *testing.T) {
	eachAPI(t, func(t *testing.T, open opener) {
		r := newRig(t, tunnel.Limits{})
		refused := make(chan struct{}, 100)
		r.relay.setGate(func() bool { refused <- struct{}{}; return false })
		c, s := open(r, target(t, echo))
		eventually(t, "a lane is tried", func() bool {
			_, err := c.Write(make([]byte, 60<<10))
			must(t, err)
			_, err = io.CopyN(io.Discard, c, 60<<10)
			must(t, err)
			return len(refused) > 0
		})
		must(t, echoWhole(c, noiseBytes(1, 6<<20), 1))
		if s.Moved() || len(refused) != 1 {
			t.Errorf("moved %t after %d attempts, want one attempt and a pause", s.Moved(), len(refused))
		}
	})
}

func TestLanesAreLimited(t *testing.T) {
	r, address := newRig(t, tunnel.Limits{Lanes: 1}), target(t, echo)
	first, second := r.dial(t, address), r.dial(t, address)
	pushUntilMoved(t, first, first)
	must(t, echoWhole(second, noiseBytes(1, 4<<20), 1))
	if second.Moved() {
		t.Error("a second stream moved")
	}
	first.Close()
	second.Close()
	r.awaitIdle(t)
	third := r.dial(t, address)
	pushUntilMoved(t, third, third)
}

// holdLanes makes each new connection wait; asked is closed when the first one does.
func holdLanes(t *testing.T, r *rig) (asked chan struct{}, proceed func()) {
	asked, open := make(chan struct{}), make(chan struct{})
	ask, proceed := sync.OnceFunc(func() { close(asked) }), sync.OnceFunc(func() { close(open) })
	r.relay.setGate(func() bool { ask(); <-open; return true })
	t.Cleanup(proceed)
	return asked, proceed
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestClientHalfClosesWhileTheStreamMoves(t *testing.T) {
	eachAPI(t, func(t *testing.T, open opener) {
		r := newRig(t, tunnel.Limits{})
		asked, proceed := holdLanes(t, r)
		counted, answer, want := make(chan int64, 1), make(chan struct{}), noiseBytes(3, 3<<20)
		c, s := open(r, target(t, func(c *net.TCPConn) {
			n, _ := io.Copy(io.Discard, plain{c})
			counted <- n
			<-answer
			_, _ = c.Write(want)
		}))
		var sent int64
		for !isClosed(asked) {
			n, err := c.Write(make([]byte, 64<<10))
			must(t, err)
			sent += int64(n)
		}
		must(t, c.CloseWrite())
		if n := <-counted; n != sent {
			t.Fatalf("the target read %d of %d bytes", n, sent)
		}
		proceed()
		eventually(t, "the stream moves", s.Moved)
		close(answer)
		if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, want) {
			t.Errorf("read %d of %d bytes, %v", len(got), len(want), err)
		}
	})
}

func TestTargetHalfClosesWhileTheStreamMoves(t *testing.T) {
	eachAPI(t, func(t *testing.T, open opener) {
		r := newRig(t, tunnel.Limits{})
		asked, proceed := holdLanes(t, r)
		got, want := make(chan []byte, 1), noiseBytes(4, 3<<20)
		c, s := open(r, target(t, func(c *net.TCPConn) {
			for !isClosed(asked) {
				_, _ = c.Write(make([]byte, 64<<10))
			}
			_ = c.CloseWrite()
			data, _ := io.ReadAll(c)
			got <- data
		}))
		_, err := io.Copy(io.Discard, plain{c})
		must(t, err)
		proceed()
		eventually(t, "the stream moves", s.Moved)
		_, err = c.Write(want)
		must(t, err)
		c.Close()
		if data := <-got; !bytes.Equal(data, want) {
			t.Errorf("the target read %d of %d bytes", len(data), len(want))
		}
		r.awaitIdle(t)
	})
}

func TestStreamClosedWhileItMovesLeavesNothing(t *testing.T) {
	eachAPI(t, func(t *testing.T, open opener) {
		r := newRig(t, tunnel.Limits{})
		asked, proceed := holdLanes(t, r)
		ended := make(chan struct{})
		c, _ := open(r, target(t, func(c *net.TCPConn) { endless(c); close(ended) }))
		for !isClosed(asked) {
			_, err := io.CopyN(io.Discard, c, 64<<10)
			must(t, err)
		}
		c.Close()
		proceed()
		<-ended
		r.awaitIdle(t)
		ping(t, r.dial(t, target(t, echo)))
	})
}

func TestCutIsNeverTakenForTheEnd(t *testing.T) {
	for name, test := range map[string]struct {
		moved bool
		link  int
		old   bool
	}{
		"session": {false, 0, false}, "session under a lane": {true, 0, false}, "lane": {true, 1, false},
		"old session": {false, 0, true}, "old session under a lane": {true, 0, true}, "old lane": {true, 1, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, seen := newRig(t, tunnel.Limits{Resume: -1, OldAgent: test.old}), make(chan error, 1)
			s := r.dial(t, target(t, func(c *net.TCPConn) {
				_, err := io.Copy(plain{c}, plain{c})
				seen <- err
			}))
			other := r.dial(t, target(t, echo))
			if ping(t, s); test.moved {
				pushUntilMoved(t, s, s)
			}
			r.relay.link(test.link).cut()
			if _, err := io.ReadAll(s); !errors.Is(err, tunnel.ErrCut) {
				t.Errorf("the client read %v, want ErrCut", err)
			}
			if err := <-seen; err == nil {
				t.Error("the target saw a clean end")
			}
			if test.link != 0 {
				ping(t, other)
			}
		})
	}
}

func TestTargetsResetFollowsItsLastWords(t *testing.T) {
	r, heard := newRig(t, tunnel.Limits{}), make(chan struct{})
	s := r.dial(t, target(t, func(c *net.TCPConn) {
		_, _ = c.Write([]byte("too large"))
		<-heard
		_ = c.SetLinger(0)
	}))
	eventually(t, "the words arrive", func() bool { return s.Buffered() > 0 })
	close(heard)
	eventually(t, "the agent lets go", func() bool { return r.agent.Streams() == 0 })
	if got, err := io.ReadAll(s); string(got) != "too large" || !errors.Is(err, tunnel.ErrCut) {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestTargetGetsAllAndACleanEndFromAClientThatHangsUpAtOnce(t *testing.T) {
	r := newRig(t, tunnel.Limits{})
	for _, size := range []int{0, 1, 100 << 10, 3 << 20} {
		data, failure := noiseBytes(1, size), make(chan error, 1)
		client, _ := r.splice(t, target(t, func(c *net.TCPConn) {
			got, err := io.ReadAll(c)
			if err == nil && !bytes.Equal(got, data) {
				err = fmt.Errorf("the target got %d of %d bytes", len(got), size)
			}
			failure <- err
		}))
		_, err := client.Write(data)
		must(t, errors.Join(err, client.Close()))
		must(t, <-failure)
	}
	r.awaitIdle(t)
}

func TestSlowReaderGetsAllThatAFinishedTargetSent(t *testing.T) {
	eachAPI(t, func(t *testing.T, open opener) {
		r, want := newRig(t, tunnel.Limits{Linger: 20 * time.Millisecond}), noiseBytes(5, 2<<20)
		c, _ := open(r, target(t, func(c *net.TCPConn) {
			_, _ = io.Copy(io.Discard, plain{c})
			_, _ = c.Write(want)
		}))
		must(t, c.CloseWrite())
		var got bytes.Buffer
		// Each pause is longer than an abandoned stream would be given.
		for range time.Tick(100 * time.Millisecond) {
			if _, err := io.CopyN(&got, c, 300<<10); err != nil {
				break
			}
		}
		if !bytes.Equal(got.Bytes(), want) {
			t.Errorf("read %d of %d bytes", got.Len(), len(want))
		}
	})
}

func TestStalledStreamsHoldLittleAndHoldUpNoOther(t *testing.T) {
	r := newRig(t, tunnel.Limits{})
	r.relay.setGate(func() bool { return false }) // keep them all on the one session
	download := r.dial(t, target(t, endless))
	_, err := io.CopyN(io.Discard, download, 4<<20)
	must(t, err)
	upload := r.dial(t, target(t, func(*net.TCPConn) { <-t.Context().Done() }))
	go func() { _, _ = io.Copy(upload, noise(0)) }()

	must(t, echoWhole(r.dial(t, target(t, echo)), noiseBytes(1, 8<<20), 1))
	if n := download.Buffered(); n == 0 || n > tunnel.MaxWindow {
		t.Errorf("%d bytes wait for the stalled reader, want some, and at most %d", n, tunnel.MaxWindow)
	}
}

func TestAbandonedStreamEndsThoughItsTargetNeitherReadsNorCloses(t *testing.T) {
	r := newRig(t, tunnel.Limits{Linger: 200 * time.Millisecond})
	deaf := target(t, func(*net.TCPConn) { <-t.Context().Done() })
	idle, _ := r.splice(t, deaf)
	blocked, _ := r.splice(t, deaf)
	for err := error(nil); err == nil; {
		_ = blocked.SetWriteDeadline(time.Now().Add(300 * time.Millisecond))
		_, err = blocked.Write(make([]byte, 256<<10))
	}
	idle.Close()
	blocked.Close()
	r.awaitIdle(t)
}

func TestSpliceWorksOnAnyConnection(t *testing.T) {
	r, want := newRig(t, tunnel.Limits{}), noiseBytes(6, 2<<20)
	near, far := net.Pipe()
	s := r.dial(t, target(t, func(c *net.TCPConn) { _, _ = io.CopyN(plain{c}, plain{c}, int64(len(want))) }))
	counts := make(chan [2]int64)
	go func() {
		up, down := tunnel.Splice(far, s)
		counts <- [2]int64{up, down}
	}()
	go func() { _, _ = near.Write(want) }()
	if got, err := io.ReadAll(near); err != nil || !bytes.Equal(got, want) {
		t.Errorf("read %d of %d bytes, %v", len(got), len(want), err)
	}
	if got := <-counts; got != [2]int64{2 << 20, 2 << 20} {
		t.Errorf("Splice counted %v", got)
	}
}
