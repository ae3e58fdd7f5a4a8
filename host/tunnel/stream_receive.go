package tunnel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"
)

// pump reads the carrier until it ends. It never waits for anything else, not
// even to write: remotedialer buffers without bound what pump does not take.
func (s *Stream) pump() {
	var err error
	for err == nil {
		kind, payload, failure := s.frames.next()
		if err = failure; err == nil {
			err = s.handle(kind, payload.Bytes)
			payload.Release()
		}
	}
	if errors.Is(err, errProtocol) {
		s.link.end(err)
	}
	// While the session lives, any end is the peer's close: if a frame of ours crosses
	// that, remotedialer's "connection not found" can arrive ahead of its EOF.
	if cause := s.link.ended(); cause != nil && !errors.Is(err, io.EOF) {
		s.cut(cause)
	} else {
		s.peerClosed()
	}
	// This frees a writer that the peer has paused through remotedialer.
	_ = s.carrier.Close()
}

func (s *Stream) handle(kind frameKind, payload []byte) error {
	switch kind {
	case frameData:
		return s.receive(payload)
	case frameCredit:
		if len(payload) != 4 {
			return fmt.Errorf("%w: a credit of %d bytes", errProtocol, len(payload))
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.credit = int(min(int64(s.credit)+int64(binary.BigEndian.Uint32(payload)), 1<<30))
		s.writable.Broadcast()
	case frameFIN:
		s.mu.Lock()
		defer s.mu.Unlock()
		s.gotFIN = s.gotFIN || !s.peerMoved
		s.readable.Broadcast()
	case frameMoved:
		if err := s.readFromLane(); err != nil {
			return err
		}
		return s.link.role.onLaneFrame(s, kind, payload)
	case frameMove, frameStay:
		return s.link.role.onLaneFrame(s, kind, payload)
	case frameAbort:
		s.abort()
	case frameResult:
		return fmt.Errorf("%w: a second dial result", errProtocol)
	}
	return nil
}

// readFromLane makes reading go on with the lane, once the inbox is empty.
func (s *Stream) readFromLane() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lane == nil || s.peerMoved {
		return fmt.Errorf("%w: a move to a lane that is not there", errProtocol)
	}
	s.peerMoved = true
	s.readable.Broadcast()
	return nil
}

func (s *Stream) receive(data []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(data) > s.allowed || s.gotFIN || s.peerMoved {
		return fmt.Errorf("%w: data beyond its credit or its end", errProtocol)
	}
	s.allowed -= len(data)
	bulk := s.noteLocked(len(data))
	// With nothing queued ahead, hand the data straight to the socket and wake nobody.
	if sink := s.sink; sink != nil && len(s.inbox) == 0 && !s.delivering {
		s.mu.Unlock()
		n := sink.TryWrite(data)
		s.mu.Lock()
		data = data[n:]
		s.consumeLocked(n)
	}
	if len(data) > 0 && !s.closed {
		s.inbox = append(s.inbox, data...)
		s.readable.Broadcast()
	}
	if bulk {
		go s.link.role.bulk(s)
	}
	return nil
}

// consumeLocked credits the peer for data that has left the inbox, half a window at a time.
func (s *Stream) consumeLocked(n int) {
	s.countReceived(n)
	if s.consumed += n; s.consumed < s.window/2 || s.closed || s.peerMoved || s.gotFIN {
		return
	}
	grant, now := s.consumed, time.Now()
	// A busy stream gets a larger window, for links where the round trip is long.
	if more := min(3*s.window, maxWindow-s.window); now.Sub(s.creditedAt) < bulkPeriod && s.link.growWindow(more) {
		s.window += more
		grant += more
	}
	s.consumed, s.creditedAt = 0, now
	s.allowed += grant
	go s.sendControl(frameCredit, binary.BigEndian.AppendUint32(nil, uint32(grant)))
}

func (s *Stream) shrinkWindowLocked() {
	s.link.grown.Add(int64(initialWindow - s.window))
	s.window = initialWindow
}

func (s *Stream) countReceived(n int) {
	s.received.Add(int64(n))
	s.link.role.carried(0, n)
}

// awaitLocked waits until there is something to read: in the inbox if it returns
// neither a lane nor an error. The error is io.EOF after the peer's half-close.
func (s *Stream) awaitLocked() (lane, error) {
	for {
		switch {
		case s.readErr != nil:
			return nil, s.readErr
		case len(s.inbox) > 0:
			return nil, nil
		case s.gotFIN:
			return nil, io.EOF
		case s.peerMoved:
			s.shrinkWindowLocked()
			return s.lane, nil
		case s.sendErr != nil:
			return nil, s.sendErr
		}
		s.readable.Wait()
	}
}

// Read returns io.EOF once the far end has closed or half-closed, and ErrCut if the stream broke.
func (s *Stream) Read(p []byte) (int, error) {
	s.mu.Lock()
	lane, err := s.awaitLocked()
	if lane != nil {
		s.mu.Unlock()
		n, err := lane.read(p)
		s.countReceived(n)
		return n, s.explainRead(err)
	}
	defer s.mu.Unlock()
	if err != nil {
		return 0, err
	}
	n := copy(p, s.inbox)
	if s.inbox = s.inbox[n:]; len(s.inbox) == 0 {
		s.inbox = nil
	}
	s.consumeLocked(n)
	return n, nil
}

func (s *Stream) explainRead(err error) error {
	if errors.Is(err, io.EOF) {
		return io.EOF
	}
	return s.explain(err)
}
