package tunnel

import (
	"context"
	"crypto/subtle"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

var errReplayed = errors.New("that request to resume a session was used before")

// connection ends when a session loses its connection. The dials that wait for an answer then go elsewhere.
type connection struct {
	context.Context
	cancel   context.CancelFunc
	reported atomic.Bool
}

func newConnection() *connection {
	ctx, cancel := context.WithCancel(context.Background())
	return &connection{Context: ctx, cancel: cancel}
}

// claim returns the session that an authenticated node asks to resume, or nil if that node has no such session.
func (s *Server) claim(node string, agent hello) (*serverSession, error) {
	request, asked := agent.Resumable.Sessions[string(s.id)]
	if !asked {
		return nil, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	// The agent may have noticed the loss first, so the session may still be listed.
	for _, session := range slices.Concat(s.suspended[node], s.sessions[node]) {
		if session.secret == "" || subtle.ConstantTimeCompare([]byte(session.secret), []byte(request.Secret)) == 0 || session.link.ended() != nil {
			continue
		}
		if request.Attempt <= session.attempt {
			return nil, errReplayed
		}
		session.attempt = request.Attempt
		return session, nil
	}
	return nil, nil
}

// resume goes on with a connection whose handshake gave the agent that generation of the settings.
func (ss *serverSession) resume(c net.Conn, generation uint64) {
	s := ss.server
	s.mu.Lock()
	ss.address, ss.connectedAt = c.RemoteAddr().String(), time.Now()
	s.mu.Unlock()
	if ss.link.attach(c) != nil {
		return
	}
	s.metrics.resumes.WithLabelValues(resumeDone).Inc()
	s.log.Info("Tunnel agent connected", "node", ss.node, "address", ss.remoteAddress(), "version", ss.version, "resumed-streams", ss.link.streamCount())
	s.mu.RLock()
	current := s.welcome
	s.mu.RUnlock()
	if current.Generation != generation {
		ss.tell(current)
	}
}

// connectionChanged moves the session between the server's two lists. To new dials, a suspended session is gone.
func (ss *serverSession) connectionChanged() {
	if ss.link.resumable == nil {
		return
	}
	s := ss.server
	s.mu.Lock()
	state, cause := ss.link.resumable.State()
	connection, stopping := ss.connection.Load(), s.stopping
	lost := state == resume.Down && s.unlistLocked(ss)
	back := (state == resume.Attaching || state == resume.Up) && take(s.suspended, ss)
	if lost {
		s.suspended[ss.node] = append(s.suspended[ss.node], ss)
	} else if back {
		ss.connection.Store(newConnection())
		s.sessions[ss.node] = append(s.sessions[ss.node], ss)
		delete(s.lost, ss.node)
	}
	s.mu.Unlock()
	if lost || back {
		s.changed.fire()
	}
	if lost {
		ss.reportLoss(connection, cause)
	}
	if lost && stopping {
		ss.link.endWithStreams(errStopping)
	}
}

// reportLoss returns false if that connection's loss was reported before.
func (ss *serverSession) reportLoss(c *connection, cause error) bool {
	if c.cancel(); c.reported.Swap(true) {
		return false
	}
	ss.noteLoss(cause)
	ss.server.metrics.sessionEnded(cause)
	ss.server.log.Info("Tunnel agent disconnected", "node", ss.node, "address", ss.remoteAddress(), "cause", cause)
	return true
}

func (ss *serverSession) remoteAddress() string {
	ss.server.mu.RLock()
	defer ss.server.mu.RUnlock()
	return ss.address
}
