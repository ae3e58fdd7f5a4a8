package tunnel

import "time"

// Limits lets a test shrink what it would otherwise have to reach or wait for. Zero keeps the default.
type Limits struct {
	Streams, PendingDials, PendingPerTarget, Lanes        int
	Heartbeat, DialTimeout, DialWait, Linger, ServerDrain time.Duration
	// Resume is negative to turn resumption off. OldAgent makes the agent offer none.
	Resume   time.Duration
	OldAgent bool
}

func (l Limits) apply(to *limits) {
	override(&to.streams, l.Streams)
	override(&to.pendingDials, l.PendingDials)
	override(&to.pendingPerTarget, l.PendingPerTarget)
	override(&to.lanes, l.Lanes)
	override(&to.heartbeat, l.Heartbeat)
	override(&to.dialTimeout, l.DialTimeout)
	override(&to.dialWait, l.DialWait)
	override(&to.reconnectWait, l.DialWait)
	override(&to.linger, l.Linger)
	override(&to.serverDrain, l.ServerDrain)
	override(&to.resume, l.Resume)
	override(&to.laneGrace, l.Resume)
	to.resume, to.cannotResume = max(to.resume, 0), l.OldAgent
}

func override[T int | time.Duration](field *T, value T) {
	if value != 0 {
		*field = value
	}
}

func (s *Server) SetLimits(l Limits) { l.apply(&s.limits) }
func (c *Client) SetLimits(l Limits) { l.apply(&c.limits) }

// Held counts what must return to zero once every stream has ended.
func (s *Server) Held() (streams, lanes, windowBytes int) {
	for _, session := range s.allSessions() {
		windowBytes += int(session.link.grown.Load())
	}
	return s.streamCount(), s.lanes.count(), windowBytes
}

// Unacknowledged is what both ends keep for sending again.
func Unacknowledged(s *Server, c *Client) int64 {
	return s.unacknowledged.Kept() + c.unacknowledged.Kept()
}

// Streams counts the agent's open streams.
func (c *Client) Streams() (n int) {
	for _, session := range c.allSessions() {
		n += session.link.streamCount()
	}
	return n
}

// Buffered is what has arrived on the session and is still unread.
func (s *Stream) Buffered() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.inbox)
}

const (
	BulkBytes = bulkBytes
	MaxWindow = maxWindow
)

// PastCrossing returns a condition: a dial that is pending now would no longer be retried if the session ended.
func PastCrossing(s *Server, node string) func() bool {
	began := time.Now()
	return func() bool {
		agent, _ := s.Agent(node)
		return agent.RTT > 0 && time.Since(began) > crossing+2*agent.RTT
	}
}
