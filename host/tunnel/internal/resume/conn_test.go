package resume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
)

// pipe is two Wires in memory. It breaks after a number of bytes, and drops what is then unread.
type pipe struct {
	mu      sync.Mutex
	arrived sync.Cond
	unread  [2][]byte
	unsent  [2][]byte
	woken   [2]bool
	closed  [2]bool
	left    int
}

type pipeEnd struct {
	*pipe
	side int
}

func newPipe(lifetime int) [2]pipeEnd {
	p := &pipe{left: lifetime}
	p.arrived.L = &p.mu
	return [2]pipeEnd{{p, 0}, {p, 1}}
}

func (e pipeEnd) change(change func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	change()
	e.arrived.Broadcast()
}

func (e pipeEnd) Read(p []byte) (n int, _ error) {
	e.change(func() {
		n = copy(p[:min(len(p), e.left)], e.unread[e.side])
		e.unread[e.side], e.left = e.unread[e.side][n:], e.left-n
	})
	return n, nil
}

func (e pipeEnd) Wait() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	for ; e.left > 0 && !e.closed[e.side]; e.arrived.Wait() {
		if len(e.unread[e.side]) > 0 || e.woken[e.side] {
			e.woken[e.side] = false
			return nil
		}
		if e.closed[1-e.side] {
			break
		}
	}
	return io.ErrUnexpectedEOF
}

// Write leaves the last byte of every other long write to Flush.
func (e pipeEnd) Write(pieces [][]byte) (all bool, _ error) {
	e.change(func() {
		data := bytes.Join(pieces, nil)
		if len(data) > 100 && len(data)%2 == 0 {
			data, e.unsent[e.side] = data[:len(data)-1], data[len(data)-1:]
		}
		e.unread[1-e.side], all = append(e.unread[1-e.side], data...), e.unsent[e.side] == nil
	})
	return all, nil
}

func (e pipeEnd) Flush() error {
	e.change(func() { e.unread[1-e.side], e.unsent[e.side] = append(e.unread[1-e.side], e.unsent[e.side]...), nil })
	return nil
}

func (e pipeEnd) Wake()       { e.change(func() { e.woken[e.side] = true }) }
func (e pipeEnd) Close()      { e.change(func() { e.closed[e.side] = true }) }
func (e pipeEnd) Reset()      { e.change(func() { e.left = 0 }) }
func (e pipeEnd) Lossy() bool { return false }

type owner struct {
	peer    *Conn
	changed chan struct{}
}

func (o *owner) HeartbeatAnswered(time.Duration) {}

func (o *owner) Acknowledge(received uint64) {
	if o.peer != nil {
		o.peer.Acknowledged(received)
	}
}

func (o *owner) StateChanged() {
	select {
	case o.changed <- struct{}{}:
	default:
	}
}

func newConn(role Role, budget *Budget, o *owner) *Conn {
	return New(Options{Role: role, Heartbeat: time.Hour, Timeout: time.Hour, Path: &Path{}, Budget: budget, Owner: o})
}

// newPair gives two Conns a new pipe whenever either has none, until the test ends.
func newPair(t *testing.T, roles [2]Role, budget *Budget, lifetime func() int) (conns [2]*Conn) {
	changed := make(chan struct{}, 1)
	owners := [2]*owner{{changed: changed}, {changed: changed}}
	for i := range conns {
		conns[i] = newConn(roles[i], budget, owners[i])
		owners[1-i].peer = conns[i]
		t.Cleanup(func() { conns[i].Close(io.ErrClosedPipe) })
	}
	owners[0].StateChanged()
	go func() {
		for range changed {
			first, _ := conns[0].State()
			second, _ := conns[1].State()
			if first == Ended || second == Ended {
				return
			}
			if first == Down || second == Down {
				var both sync.WaitGroup
				for i, wire := range newPipe(lifetime()) {
					both.Go(func() { _ = conns[i].Attach(wire) })
				}
				both.Wait()
			}
		}
	}()
	return conns
}

func TestBytesArriveOnceAndInOrderWhereverTheWireBreaks(t *testing.T) {
	for seed := range uint64(200) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			roles, scale := [][2]Role{{Lane, Lane}, {ServerSession, AgentSession}}[seed%2], 6+seed/2%15
			cuts := rand.New(rand.NewPCG(seed, 2))
			conns := newPair(t, roles, &Budget{}, func() int { return cuts.IntN(40 + 1<<cuts.Uint64N(scale+1)) })
			var all sync.WaitGroup
			for i, c := range conns {
				random := rand.New(rand.NewPCG(seed, uint64(i)))
				data := make([]byte, random.IntN(1<<scale))
				_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(i)}).Read(data)
				clean := random.IntN(2) == 0
				all.Go(func() {
					for rest := data; len(rest) > 0; {
						n, err := c.Write(rest[:min(len(rest), 1+random.IntN(1<<scale/4))])
						if rest = rest[n:]; err != nil {
							t.Error(err)
							return
						}
					}
					_ = c.CloseWrite(clean)
					c.AwaitDelivery()
				})
				all.Go(func() {
					got, err := io.ReadAll(conns[1-i])
					if !bytes.Equal(got, data) || clean && err != nil || !clean && !errors.Is(err, ErrAborted) {
						t.Errorf("read %d of %d bytes, then %v; the end was clean: %t", len(got), len(data), err, clean)
					}
				})
			}
			all.Wait()
		})
	}
}

func TestSessionSendsAtOnceWhatIsPromptAndTheRestByItself(t *testing.T) {
	conns := newPair(t, [2]Role{ServerSession, AgentSession}, &Budget{}, func() int { return math.MaxInt })
	write := func() { _, _ = conns[0].Write([]byte("x")) }
	conns[0].Promptly(write)
	conns[0].mu.Lock()
	if conns[0].flushTimer != nil {
		t.Error("a prompt write relies on the timer")
	}
	conns[0].mu.Unlock()
	for range 3 {
		if _, err := conns[1].Read(make([]byte, 1)); err != nil {
			t.Fatal(err)
		}
		write()
	}
}

func TestLaneKeepsNoMoreThanItsLimit(t *testing.T) {
	budget, block := &Budget{}, make([]byte, 100_000)
	lane := newConn(Lane, budget, &owner{})
	lane.window.size, lane.window.period = laneWindow, now()
	for _, full := lane.Room(false); full == nil; _, full = lane.Room(false) {
		_, _ = lane.Write(block)
	}
	if budget.Kept() > laneWindow {
		t.Errorf("it keeps %d bytes", budget.Kept())
	}
}

func TestWhatIsKeptIsBounded(t *testing.T) {
	budget, block := &Budget{}, make([]byte, 32<<10)
	session := newConn(ServerSession, budget, &owner{})
	for _, full := session.Room(false); full == nil; _, full = session.Room(false) {
		_, _ = session.Write(block)
	}
	if _, full := session.Room(true); budget.Kept() != initialWindow || full != nil {
		t.Errorf("data waits after %d bytes, and an urgent write waits too: %t", budget.Kept(), full != nil)
	}
	var err error
	for err == nil && budget.Kept() < 2*sessionLimit {
		_, err = session.Write(block)
	}
	if !errors.Is(err, ErrNotReading) || budget.Kept() != 0 {
		t.Errorf("writing without room ended with %v, and %d bytes kept", err, budget.Kept())
	}

	lane := newConn(Lane, budget, &owner{})
	lane.window.size, lane.window.period = laneWindow, now()
	budget.kept.Add(sharedBytes)
	for _, full := lane.Room(true); full == nil; _, full = lane.Room(true) {
		lane.queue.add(block)
	}
	if kept := lane.queue.len(); kept > ownBytes {
		t.Errorf("with the budget used up, a lane keeps %d bytes", kept)
	}
}

func counted(kind frameKind, count uint64) []byte {
	return binary.BigEndian.AppendUint64([]byte{byte(kind)}, count)
}

// play gives a Conn that has five bytes to send all that its peer says.
func play(role Role, frames []byte) (c *Conn, read []byte) {
	c, ends := newConn(role, &Budget{}, &owner{}), newPipe(math.MaxInt)
	c.options.Timeout = 0
	_, _ = c.Write([]byte("hello"))
	_, _ = ends[1].Write([][]byte{frames})
	_ = ends[1].Flush()
	ends[1].Close()
	_ = c.Attach(ends[0])
	read, _ = io.ReadAll(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.err == nil {
		c.waitLocked()
	}
	return c, read
}

var breaches = map[string][][]byte{
	"no count first":             {{byte(frameBeat)}},
	"data first":                 {{byte(frameData), 0, 0, 0, 1, 'x'}},
	"a count of what never came": {counted(frameSync, 1)},
	"a second count":             {counted(frameSync, 0), counted(frameSync, 0)},
	"an ack beyond the data":     {counted(frameSync, 0), counted(frameAck, 6)},
	"an unknown frame":           {counted(frameSync, 0), {200}},
	"data after the end":         {counted(frameSync, 0), {byte(frameEnd), byte(frameData), 0, 0, 0, 1, 'x'}},
}

func TestPeerThatBreaksTheProtocolEndsTheConn(t *testing.T) {
	for name, frames := range breaches {
		c, _ := play(ServerSession, bytes.Join(frames, nil))
		if _, err := c.State(); !errors.Is(err, ErrProtocol) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzFrames(f *testing.F) {
	for _, frames := range breaches {
		f.Add(false, bytes.Join(frames, nil))
	}
	f.Fuzz(func(t *testing.T, lane bool, frames []byte) {
		c, read := play(map[bool]Role{true: Lane, false: ServerSession}[lane], frames)
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(read) > len(frames) || c.acked > 5 {
			t.Errorf("read %d bytes from %d, and took %d of 5 as acknowledged", len(read), len(frames), c.acked)
		}
	})
}
