package tunnel

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/socket"
)

// ErrCut is the error of a stream that ended without its peer's half-close: bytes may be missing.
var ErrCut = errors.New("the stream was cut")

var (
	errPeerGone  = fmt.Errorf("%w: the far end closed it", ErrCut)
	errAbandoned = errors.New("one end had gone and the other had stopped reading")
	longAgo      = time.Unix(1, 0)
)

// Stream is one connection through a tunnel. One goroutine may read while
// another writes, and Close interrupts both. It has no deadlines.
type Stream struct {
	link           *link
	carrier        io.ReadWriteCloser
	frames         frameReader
	sent, received atomic.Int64
	// over is closed once nothing more can be sent, by either end's doing.
	over chan struct{}

	// sendMu orders frames on the carrier. It is taken before mu.
	sendMu sync.Mutex

	mu                 sync.Mutex // guards all below
	readable, writable sync.Cond

	inbox      []byte
	sink       *socket.Socket // where Splice wants data; nil otherwise
	delivering bool           // Splice is writing what it took from inbox
	window     int            // the most that the peer may have under way
	allowed    int            // what is left of it
	consumed   int            // handed on, but not yet credited
	creditedAt time.Time
	gotFIN     bool
	peerMoved  bool

	credit  int
	sentFIN bool
	moved   bool // written under sendMu too

	lane       lane
	moving     bool // a lane has been asked for, or is there
	burst      int
	burstSince time.Time

	sendErr error // why over is closed
	readErr error // set if what is still unread must not be waited for
	closed  bool
}

func newStream(l *link) *Stream {
	now := time.Now()
	s := &Stream{
		link: l, over: make(chan struct{}),
		window: initialWindow, allowed: initialWindow, credit: initialWindow,
		creditedAt: now, burstSince: now,
	}
	s.readable.L, s.writable.L = &s.mu, &s.mu
	return s
}

func (s *Stream) carry(carrier io.ReadWriteCloser) {
	s.carrier, s.frames.from = carrier, carrier
}

// Traffic returns the bytes written to and read from the stream so far.
func (s *Stream) Traffic() (sent, received int64) { return s.sent.Load(), s.received.Load() }

// Moved reports whether the stream has a connection of its own.
func (s *Stream) Moved() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.moved
}

// Close ends the stream. What was written still arrives, followed by a clean end.
func (s *Stream) Close() error {
	s.finish(true)
	return nil
}

// finish lets go of everything. Unless clean, the peer reads ErrCut after the data.
func (s *Stream) finish(clean bool) {
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return
	}
	s.closed = true
	broken := !clean && s.sendErr == nil && (!s.gotFIN || !s.sentFIN) // and the peer has yet to learn of it
	clean = clean && s.sendErr == nil && !s.sentFIN
	s.readErr, s.inbox = net.ErrClosed, nil
	s.stopSendingLocked(net.ErrClosed)
	s.shrinkWindowLocked()
	s.mu.Unlock()

	s.sendMu.Lock()
	s.mu.Lock()
	lane, moved, peerMoved := s.lane, s.moved, s.peerMoved
	s.mu.Unlock()
	if clean && !moved {
		_ = writeFrame(s.carrier, frameFIN, nil)
	}
	s.sendMu.Unlock()
	switch {
	case s.carrier == nil:
	case broken:
		s.link.promptly(func() { _ = s.carrier.Close() })
	default:
		_ = s.carrier.Close()
	}

	if lane == nil {
		s.link.release(s)
		return
	}
	lane.interrupt()
	go func() {
		if moved {
			lane.flushOut(clean, peerMoved, s.link.limits.linger)
		}
		lane.close()
		s.link.release(s)
	}()
}

// stopSendingLocked wakes everything that waits on the stream or, for Splice, on its socket.
func (s *Stream) stopSendingLocked(err error) {
	if s.sendErr == nil {
		s.sendErr = err
		close(s.over)
	}
	s.readable.Broadcast()
	s.writable.Broadcast()
	switch {
	case s.sink == nil:
	case s.readErr != nil:
		_ = s.sink.SetDeadline(longAgo)
	default:
		_ = s.sink.SetReadDeadline(longAgo)
	}
}

// peerClosed ends sending. What the peer sent before, here or on the lane, can still be read.
func (s *Stream) peerClosed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sendErr == nil && s.lane != nil {
		s.lane.stopWriting()
	}
	s.stopSendingLocked(errPeerGone)
}

// cut ends both directions at once, unless all that the peer will send is already here.
func (s *Stream) cut(cause error) {
	err := fmt.Errorf("%w: %w", ErrCut, cause)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.readErr == nil && !s.gotFIN {
		s.readErr = err
	}
	s.stopSendingLocked(err)
	if s.lane != nil {
		s.lane.close()
	}
}

// abort is cut, whatever has arrived.
func (s *Stream) abort() {
	s.mu.Lock()
	s.gotFIN = false
	s.mu.Unlock()
	s.cut(errAbandoned)
}

// suspended reports whether the stream waits for a new connection.
func (s *Stream) suspended() bool {
	s.mu.Lock()
	lane, resumable := s.lane.(*resumableLane)
	s.mu.Unlock()
	return s.link.suspended() || resumable && isDown(lane.conn)
}

func (s *Stream) isOver() bool {
	select {
	case <-s.over:
		return true
	default:
		return false
	}
}

// noteLocked watches the data on the carrier for signs of bulk.
func (s *Stream) noteLocked(n int) (bulk bool) {
	if s.burst += n; s.burst < bulkBytes {
		return false
	}
	now := time.Now()
	bulk = !s.moving && now.Sub(s.burstSince) < bulkPeriod
	s.burst, s.burstSince = 0, now
	return bulk
}

// beginMove reports whether the stream may now be given a lane.
func (s *Stream) beginMove() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.moving || s.sendErr != nil {
		return false
	}
	s.moving = true
	return true
}

// attach gives the stream a lane, which neither direction uses yet.
func (s *Stream) attach(l lane) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.moving || s.lane != nil || s.sendErr != nil {
		return false
	}
	s.lane = l
	return true
}

// abandonMove leaves the stream where it is. It fails if a direction has moved already.
func (s *Stream) abandonMove() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.moving || s.moved || s.peerMoved {
		return false
	}
	if s.lane != nil {
		s.lane.close()
	}
	s.lane, s.moving = nil, false
	return true
}
