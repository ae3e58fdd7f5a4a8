package tunnel

import (
	"errors"
	"time"
)

// A Loss says how a session lost its connection.
type Loss int

// The ways to lose a connection.
const (
	LossBroken  Loss = iota + 1 // it was closed or reset without notice
	LossSilent                  // heartbeats went unanswered
	LossStopped                 // the agent had said that it was stopping
	LossEvicted                 // see Server.Evict
)

// RecentLoss returns how a node last lost a connection, or 0 if it has lost none within the time that it is Expected back.
func (s *Server) RecentLoss(node string) Loss {
	if loss, ok := s.losses.Load(node); ok {
		return *loss.(*Loss)
	}
	return 0
}

func (ss *serverSession) noteLoss(cause error) {
	loss := LossBroken
	switch {
	case errors.Is(cause, errReplaced):
		return
	case errors.Is(cause, errEvicted):
		loss = LossEvicted
	case ss.draining.Load():
		loss = LossStopped
	case errors.Is(cause, errSilent):
		loss = LossSilent
	}
	s, node := ss.server, ss.node
	s.losses.Store(node, &loss)
	time.AfterFunc(s.limits.reconnectWait, func() { s.losses.CompareAndDelete(node, &loss) })
}
