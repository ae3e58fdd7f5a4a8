package tunnel

import (
	"errors"
	"fmt"

	"github.com/postern-project/postern/host/socket"
)

var errHalfClosed = errors.New("write after CloseWrite")

// Write waits while the far end is not reading.
func (s *Stream) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = s.writeSome(p[written:], len(p) <= smallWrite)
		written += n
		s.countSent(n)
	}
	return written, err
}

// writeBuffer is Write for a buffer that it releases. A resumable lane keeps that in the place of a copy.
func (s *Stream) writeBuffer(buf *socket.Buffer) error {
	s.mu.Lock()
	lane, resumable := s.lane.(*resumableLane)
	direct := resumable && s.moved && !s.sentFIN && s.sendErr == nil
	s.mu.Unlock()
	if n := len(buf.Bytes); direct && lane.conn.Adopt(buf) {
		s.countSent(n)
		return nil
	}
	defer buf.Release()
	_, err := s.Write(buf.Bytes)
	return err
}

func (s *Stream) countSent(n int) {
	s.sent.Add(int64(n))
	s.link.role.carried(n, 0)
}

// writeSome may write nothing, if the stream moves meanwhile.
func (s *Stream) writeSome(p []byte, small bool) (int, error) {
	s.mu.Lock()
	for s.credit == 0 && !s.moved && !s.sentFIN && s.sendErr == nil {
		s.writable.Wait()
	}
	err, moved, lane := s.sendErr, s.moved, s.lane
	if err == nil && s.sentFIN {
		err = errHalfClosed
	}
	if err != nil || moved {
		s.mu.Unlock()
		if err != nil {
			return 0, err
		}
		n, err := lane.write(p)
		return n, s.explain(err)
	}
	p = p[:min(len(p), s.credit, maxPayload)]
	s.mu.Unlock()
	if small && s.link.roomAhead() {
		return s.sendData(p)
	}

	select {
	case s.link.turn <- struct{}{}:
		defer func() { <-s.link.turn }()
	case <-s.over:
		return 0, s.explain(ErrCut)
	}
	for {
		n, full := s.link.room()
		if full == nil {
			return s.sendData(p[:min(len(p), n)])
		}
		select {
		case <-full:
		case <-s.over:
			return 0, s.explain(ErrCut)
		}
	}
}

func (s *Stream) sendData(p []byte) (int, error) {
	s.mu.Lock()
	s.credit -= len(p)
	bulk := s.noteLocked(len(p))
	s.mu.Unlock()
	if bulk {
		s.link.role.bulk(s)
	}
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	if s.isOver() {
		return 0, s.explain(ErrCut)
	}
	if s.moved {
		return 0, nil
	}
	if err := s.sendFrame(frameData, p); err != nil {
		return 0, s.explain(err)
	}
	return len(p), nil
}

// explain prefers the reason why the stream ended to the symptom that a write met.
func (s *Stream) explain(symptom error) error {
	if symptom == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sendErr != nil {
		return s.sendErr
	}
	return fmt.Errorf("%w: %w", ErrCut, symptom)
}

// CloseWrite tells the far end that no more data follows. Reading goes on.
// It must not be called during a Write.
func (s *Stream) CloseWrite() error {
	s.sendMu.Lock()
	s.mu.Lock()
	err, again, moved, lane := s.sendErr, s.sentFIN, s.moved, s.lane
	s.sentFIN = true
	s.mu.Unlock()
	if err != nil || again {
		s.sendMu.Unlock()
		return err
	}
	if moved {
		s.sendMu.Unlock()
		return s.explain(lane.closeWrite())
	}
	defer s.sendMu.Unlock()
	return s.explain(s.sendFrame(frameFIN, nil))
}

// sendFrame is called with sendMu held.
func (s *Stream) sendFrame(kind frameKind, payload []byte) (err error) {
	s.link.promptly(func() { err = writeFrame(s.carrier, kind, payload) })
	return err
}

// sendControl ignores failure: that means the carrier has ended, which pump reports.
func (s *Stream) sendControl(kind frameKind, payload []byte) {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	_ = s.sendFrame(kind, payload)
}

// switchToLane sends all further data on the attached lane.
func (s *Stream) switchToLane() {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	s.mu.Lock()
	if s.sendErr != nil {
		s.mu.Unlock()
		return
	}
	s.mu.Unlock()
	// The frame goes first: once a writer has used the lane, the peer must learn to look there.
	_ = s.sendFrame(frameMoved, nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.moved = true
	s.writable.Broadcast()
}
