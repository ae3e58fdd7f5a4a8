package tunnel

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/postern-project/postern/host/plaintext"
)

// crossing, plus two round trips, is how soon after a dial a session's end
// means that the two crossed on the way, not that the agent died while dialling.
const crossing = 50 * time.Millisecond

var (
	errNotTaken    = errors.New("the agent did not take the dial")
	errLostMidDial = errors.New("its session ended during the dial")
)

// Dial asks a node's agent to connect to target, and returns once it has. It
// waits briefly for an agent that is Expected. The error is a *DialError, or
// the context's if that was cancelled. Once it returns, ctx no longer matters.
func (s *Server) Dial(ctx context.Context, node string, target Target) (*Stream, error) {
	fail := func(cause error, detail string) (*Stream, error) {
		if errors.Is(ctx.Err(), context.Canceled) {
			return nil, ctx.Err()
		}
		return nil, &DialError{Cause: cause, Node: node, Address: target.Address, Detail: detail}
	}
	if len(target.Address) > maxAddress {
		return fail(ErrDialFailed, fmt.Sprintf("the address is longer than %d bytes", maxAddress))
	}
	began := time.Now()
	for waitUntil := began.Add(s.limits.dialWait); ; {
		session := s.awaitSession(ctx, node, waitUntil)
		if session == nil {
			return fail(ErrNoAgent, "")
		}
		stream, detail, err := session.dial(ctx, target, began.Add(s.limits.dialTimeout))
		switch {
		case err == nil:
			return stream, nil
		case errors.Is(err, errNotTaken):
		case errors.Is(err, errLostMidDial):
			// No byte has been sent, so another session may try; but none is waited for.
			if _, connected := s.Agent(node); !connected {
				return fail(ErrNoAgent, err.Error())
			}
		default:
			return fail(err, detail)
		}
	}
}

// awaitSession returns nil if no session comes in time.
func (s *Server) awaitSession(ctx context.Context, node string, waitUntil time.Time) *serverSession {
	s.mu.RLock()
	session := s.pickLocked(node)
	s.mu.RUnlock()
	for session == nil {
		changed := s.changed.next()
		s.mu.RLock()
		session = s.pickLocked(node)
		wait := min(time.Until(s.expectedUntilLocked(node)), time.Until(waitUntil))
		s.mu.RUnlock()
		if session != nil || wait <= 0 {
			break
		}
		select {
		case <-changed:
		case <-time.After(wait):
		case <-ctx.Done():
			return nil
		}
	}
	return session
}

// dial fails with one of the public causes and its detail, or with errNotTaken or errLostMidDial.
func (ss *serverSession) dial(ctx context.Context, target Target, deadline time.Time) (_ *Stream, detail string, err error) {
	if ctx.Err() != nil || !time.Now().Before(deadline) {
		return nil, "", ErrTimeout
	}
	if detail := ss.beginDial(target.Address); detail != "" {
		return nil, detail, ErrLimit
	}
	defer ss.endDial(target.Address)
	stream := newStream(ss.link)
	if !ss.link.admit(stream) {
		return nil, fmt.Sprintf("it carries %d streams, the most that one agent may", ss.link.limits.streams), ErrLimit
	}
	defer func() {
		if err != nil {
			stream.finish(false)
		}
	}()

	began, connection := time.Now(), ss.connection.Load()
	carrier, err := ss.link.openCarrier(target.network(), target.Address)
	if err != nil {
		ss.closing.Store(true)
		return nil, "", errNotTaken
	}
	stream.carry(carrier)
	giveUp := func() { _ = carrier.Close() }
	timer, stopWatching := time.AfterFunc(deadline.Sub(began), giveUp), context.AfterFunc(ctx, giveUp)
	stopWatchingLoss := context.AfterFunc(connection, giveUp)
	code, detail, err := stream.readResult()
	lost := !stopWatchingLoss()
	if inTime, wanted := timer.Stop(), stopWatching(); !inTime || !wanted {
		if ss.late() {
			return nil, "its heartbeats go unanswered, so its link may be down", ErrTimeout
		}
		return nil, "", ErrTimeout
	}
	if err != nil || lost {
		return nil, "it dropped the stream", ss.explainLoss(err, lost, time.Since(began))
	}

	switch code {
	case resultOK:
		go stream.pump()
		return stream, "", nil
	case resultClosing:
		ss.closing.Store(true)
		return nil, "", errNotTaken
	case resultRefused:
		return nil, detail, ErrRefused
	case resultTimeout:
		return nil, detail, ErrTimeout
	case resultLimit:
		return nil, detail, ErrLimit
	default:
		return nil, detail, ErrDialFailed
	}
}

// explainLoss says what it means that a carrier ended without a result.
func (ss *serverSession) explainLoss(err error, connectionLost bool, after time.Duration) error {
	if errors.Is(err, errProtocol) {
		ss.link.end(err)
		return ErrDialFailed
	}
	if ss.link.ended() != nil {
		ss.closing.Store(true)
	} else if !connectionLost {
		return ErrDialFailed
	}
	if ss.draining.Load() || after < crossing+2*time.Duration(ss.rtt.Load()) {
		return errNotTaken
	}
	return errLostMidDial
}

func (s *Stream) readResult() (resultCode, string, error) {
	kind, payload, err := s.frames.next()
	if err != nil {
		return 0, "", err
	}
	defer payload.Release()
	if kind != frameResult || len(payload.Bytes) == 0 {
		return 0, "", fmt.Errorf("%w: a stream that starts without a dial result", errProtocol)
	}
	return resultCode(payload.Bytes[0]), plaintext.Line(string(payload.Bytes[1:]), maxDetail), nil
}

// beginDial counts a pending dial, or says which limit forbids it.
func (ss *serverSession) beginDial(address string) (refusal string) {
	limits := ss.link.limits
	ss.mu.Lock()
	defer ss.mu.Unlock()
	switch {
	case ss.pendingTo[address] >= limits.pendingPerTarget:
		return fmt.Sprintf("%d dials to that address are still unanswered", limits.pendingPerTarget)
	case ss.pending >= limits.pendingDials:
		return fmt.Sprintf("%d of its dials are still unanswered", limits.pendingDials)
	case ss.pendingTo == nil:
		ss.pendingTo = map[string]int{}
	}
	ss.pending++
	ss.pendingTo[address]++
	return ""
}

func (ss *serverSession) endDial(address string) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.pending--
	if ss.pendingTo[address]--; ss.pendingTo[address] == 0 {
		delete(ss.pendingTo, address)
	}
}
