// Package resume keeps a byte stream whole across the connections that carry it.
//
// Each end counts the bytes that it has received, and keeps those that it has
// sent until the peer acknowledges them. On a new connection both first state
// their count, and go on from the other's. The acknowledgements also measure the
// link, so that a sender keeps no more under way than the link needs to stay busy.
//
// Dialling, and deciding who may resume, are the caller's.
package resume

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// Why a connection was lost, or a Conn ended.
var (
	ErrSilent     = errors.New("the peer stopped answering heartbeats")
	ErrPeerClosed = errors.New("the peer closed the session")
	ErrNotReading = errors.New("the peer has stopped reading")
	ErrProtocol   = errors.New("the peer broke the tunnel protocol")
	ErrExpired    = errors.New("no new connection came within tunnel-resume-timeout")
)

// closeWait is how long the last frames of a closed Conn may take to leave.
const closeWait = time.Second

// Wire is one network connection. One goroutine reads while another writes.
type Wire interface {
	// Read does not wait. It returns 0 and no error if nothing has arrived.
	Read(p []byte) (int, error)
	// Wait returns once more bytes have arrived, or after Wake.
	Wait() error
	Wake()
	// Write sends the pieces together, and does not wait. If the network has not taken them all, Flush must come next.
	Write(pieces [][]byte) (all bool, err error)
	// Flush waits until the network has taken the rest. A session's Wire leaves none.
	Flush() error
	// Lossy reports whether packets were lost since the last call, on a link that has no long queue.
	Lossy() bool
	Close()
	// Reset is Close that also drops what is unsent.
	Reset()
}

// Role says what a Conn is used for.
type Role int

const (
	// ServerSession and AgentSession are read without pause, and their Write never waits.
	ServerSession Role = iota
	AgentSession
	// Lane is read only as fast as its consumer goes, and its Write waits for room.
	Lane
)

// State says whether a Conn has a Wire.
type State int

const (
	Down      State = iota
	Attaching       // the peer's count has yet to arrive
	Up
	Ended
)

// Owner hears from a Conn. No method may wait for the network.
type Owner interface {
	// StateChanged may come late, and twice at once: ask State.
	StateChanged()
	// HeartbeatAnswered gives a session's round trip.
	HeartbeatAnswered(time.Duration)
	// Acknowledge must pass a lane's count to the peer's Acknowledged by another,
	// reliable way. On the lane itself it could be stuck behind data that nobody reads.
	Acknowledge(received uint64)
}

// Options configures a Conn.
type Options struct {
	Role      Role
	Heartbeat time.Duration
	// Timeout is how long the Conn waits for a new Wire. With 0 it ends with its first.
	Timeout time.Duration
	Path    *Path
	Budget  *Budget
	Owner   Owner
}

// Conn is one end of a stream. Offsets count its bytes from 0, and its end as one more.
type Conn struct {
	options Options
	readMu  sync.Mutex
	prompt  atomic.Int32 // calls of Promptly that have yet to flush

	mu      sync.Mutex  // guards all below
	current *attachment // nil while down
	changed chan struct{}
	expiry  *time.Timer
	lost    error // why the last Wire went
	err     error // why the Conn has ended

	received, reported uint64
	readErr            error // what Read returns from now on
	gotEnd             bool
	reading            bool // Read or discard is running

	queue       queue
	end         frameKind // frameEnd or frameAbort, once the queue is complete
	sent, acked uint64    // sent is the most that any Wire was given
	writeErr    error
	unwanted    bool // the peer reads no more
	flushing    bool
	flushTimer  *time.Timer // set from a write outside Promptly until flushDelay after it
	inUse       uint64      // while flushing, the queue is kept from this offset
	window      window
}

// attachment is what a Conn knows of one Wire.
type attachment struct {
	frameReader
	heartbeat
	started bool // our count has been sent
	synced  bool // the peer's has arrived
	blocked bool // in the Wire's Flush
	sent    uint64
	due     frameSet
	control []byte   // reused by flush
	pieces  [][]byte // likewise
}

// New returns a Conn that is down, and whose Timeout does not run until it has had a Wire.
func New(options Options) *Conn {
	return &Conn{options: options, queue: queue{budget: options.Budget}, window: newWindow(options.Role, options.Path)}
}

// Attach goes on with wire, in place of any other. It returns once the peer has done the same, or wire is lost.
func (c *Conn) Attach(wire Wire) error {
	a := &attachment{frameReader: frameReader{wire: wire}}
	c.mu.Lock()
	if err := c.err; err != nil {
		c.mu.Unlock()
		wire.Close()
		return err
	}
	c.detachLocked()
	if c.expiry != nil {
		c.expiry.Stop()
		c.expiry = nil
	}
	c.current = a
	c.startHeartbeatLocked(a)
	c.mu.Unlock()
	c.options.Owner.StateChanged()
	c.mu.Lock()
	c.sendLocked(a, frameSync)
	c.mu.Unlock()

	var first frame
	var err error
	for err == nil && first.kind == 0 {
		if _, first, err = a.read(nil); err == nil && first.kind == 0 {
			err = c.wait(a)
		}
	}
	if err = c.sync(a, first, err); err == nil {
		c.options.Owner.StateChanged()
	}
	return err
}

// sync acts on the peer's first frame, or on the error that came instead.
func (c *Conn) sync(a *attachment, first frame, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.err != nil:
		return c.err
	case c.current != a:
		return errors.Join(errors.New("the connection was given up"), c.lost)
	case err != nil:
	case first.kind != frameSync:
		err = fmt.Errorf("%w: a connection that starts without a count", ErrProtocol)
	case first.count < c.acked:
		err = fmt.Errorf("%w: it asks again for bytes that it has acknowledged", ErrProtocol)
	default:
		c.window.restart(first.count)
		err = c.ackLocked(first.count)
	}
	if err != nil {
		c.loseLocked(a, err)
		return err
	}
	a.synced, a.sent = true, first.count
	c.wakeLocked()
	if c.options.Role == ServerSession {
		c.pingLocked(a)
	}
	c.flushLocked()
	return nil
}

// State also returns why the Conn is down or has ended.
func (c *Conn) State() (State, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.err != nil:
		return Ended, c.err
	case c.current == nil:
		return Down, c.lost
	case !c.current.synced:
		return Attaching, nil
	}
	return Up, nil
}

// Disconnect gives up the present Wire, if there is one.
func (c *Conn) Disconnect(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != nil {
		c.loseLocked(c.current, cause)
	}
}

func (c *Conn) loseLocked(a *attachment, cause error) {
	if c.current != a {
		return
	}
	c.detachLocked()
	c.lost = cause
	if c.err != nil || c.options.Timeout == 0 || errors.Is(cause, ErrProtocol) {
		c.closeLocked(cause)
		return
	}
	var expiry *time.Timer
	expiry = time.AfterFunc(c.options.Timeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.expiry == expiry {
			c.closeLocked(fmt.Errorf("%w, and %w", cause, ErrExpired))
		}
	})
	c.expiry = expiry
	go c.options.Owner.StateChanged()
}

func (c *Conn) detachLocked() {
	if a := c.current; a != nil {
		a.timer.Stop()
		a.wire.Reset()
		c.current = nil
		c.wakeLocked()
	}
}

// Close ends the Conn, and tells the peer if that can be done at once. The first cause is kept.
func (c *Conn) Close(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeLocked(cause)
}

func (c *Conn) closeLocked(cause error) {
	if c.err == nil {
		c.err = cause
		if c.expiry != nil {
			c.expiry.Stop()
		}
		c.wakeLocked()
		go c.options.Owner.StateChanged()
		if a := c.current; a != nil {
			a.wire.Wake()
			a.timer.Reset(closeWait)
			c.sendLocked(a, frameClose)
		}
	}
	c.trimLocked()
}

// changedLocked returns a channel that is closed when anything that a caller may wait for has changed.
func (c *Conn) changedLocked() <-chan struct{} {
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	return c.changed
}

func (c *Conn) waitLocked() {
	changed := c.changedLocked()
	c.mu.Unlock()
	<-changed
	c.mu.Lock()
}

func (c *Conn) wakeLocked() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}
