package tunnel

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

// Authenticator names the node that sent a request. Its error goes to the agent,
// with 401, or with 503 if it wraps ErrTryLater.
type Authenticator func(*http.Request) (node string, err error)

// ErrTryLater marks an Authenticator's error as no fault of the agent's credentials.
var ErrTryLater = errors.New("try again later")

// ServerID tells a server from the others in Settings.Servers.
type ServerID string

var (
	errEvicted  = errors.New("evicted")
	errReplaced = errors.New("replaced by a newer session")
	errStopping = errors.New("the server is stopping")
)

// AgentInfo describes the session that a node's next dial would use.
type AgentInfo struct {
	Node    string        `json:"node"`
	Address string        `json:"address"` // as the server sees it
	Version string        `json:"version"`
	Mode    string        `json:"mode"`
	Since   time.Time     `json:"since"`
	RTT     time.Duration `json:"rttNanoseconds"` // of the last heartbeat
	Streams int           `json:"streams"`
	// Draining means that the agent is stopping. It still dials, until another agent of the node connects.
	Draining bool `json:"draining,omitempty"`
	// Late means that a heartbeat is overdue: the link may be down, so prefer another node.
	Late bool `json:"late,omitempty"`
}

// Server holds the agents' sessions and dials through them.
type Server struct {
	id             ServerID
	authenticate   Authenticator
	log            *slog.Logger
	limits         limits
	metrics        *metrics
	lanes          laneOffers
	changed        signal
	released       signal // a stream has ended
	serving        sync.WaitGroup
	unacknowledged resume.Budget
	drainOnce      sync.Once
	drainUntil     time.Time
	losses         sync.Map // of *Loss, by node

	mu        sync.RWMutex
	sessions  map[string][]*serverSession // by node, oldest first
	suspended map[string][]*serverSession // likewise, those that wait for a new connection
	lost      map[string]time.Time        // when a node's last session ended, for limits.reconnectWait
	started   time.Time
	welcome   welcome
	evictions uint64
	stopping  bool
}

// NewServer returns a server that agents reach once its Routes are served.
func NewServer(id ServerID, authenticate Authenticator, log *slog.Logger) *Server {
	s := &Server{
		id: id, authenticate: authenticate, log: log, limits: defaultLimits(),
		sessions: map[string][]*serverSession{}, suspended: map[string][]*serverSession{}, lost: map[string]time.Time{},
		welcome: welcome{Server: string(id)},
	}
	s.metrics = newMetrics(s)
	return s
}

// SetResumeTimeout says how long streams wait for their agent to connect again. 0 cuts
// them with their connection. Call it before Routes are served.
func (s *Server) SetResumeTimeout(timeout time.Duration) { s.limits.resume = timeout }

// Routes returns the handlers for sessions and for lanes.
func (s *Server) Routes() []supervisor.Route {
	return []supervisor.Route{
		{Pattern: "GET " + sessionPath, Handler: http.HandlerFunc(s.serveSession)},
		{Pattern: "GET " + lanePath, Handler: http.HandlerFunc(s.serveLane)},
	}
}

// Start begins the short time in which every agent is expected, since none can have connected yet.
func (s *Server) Start() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.started = time.Now()
}

// Close takes no more sessions, gives open streams a few seconds or until ctx ends, and ends all sessions.
func (s *Server) Close(ctx context.Context) {
	s.mu.Lock()
	s.stopping = true
	for _, sessions := range s.suspended {
		for _, session := range sessions {
			go session.link.endWithStreams(errStopping)
		}
	}
	s.mu.Unlock()
	s.changed.fire()

	s.awaitStreams(ctx)
	sessions := s.allSessions()
	for _, session := range sessions {
		session.link.sendClose()
	}
	force := time.AfterFunc(closeWait, func() {
		for _, session := range sessions {
			session.link.endWithStreams(errStopping)
		}
	})
	defer force.Stop()
	s.serving.Wait()
}

// awaitStreams waits until no stream is open, for a few seconds from its first call.
func (s *Server) awaitStreams(ctx context.Context) {
	s.drainOnce.Do(func() { s.drainUntil = time.Now().Add(s.limits.serverDrain) })
	ctx, cancel := context.WithDeadline(ctx, s.drainUntil)
	defer cancel()
	for released := s.released.next(); s.streamCount() > 0 && ctx.Err() == nil; released = s.released.next() {
		select {
		case <-released:
		case <-ctx.Done():
		}
	}
}

// Announce gives settings to every agent, now and when it connects.
func (s *Server) Announce(settings Settings) {
	settings.ClusterCIDRs, settings.Servers = slices.Clone(settings.ClusterCIDRs), slices.Clone(settings.Servers)
	s.announce(func(now *Settings) {
		settings.Credentials = now.Credentials
		*now = settings
	})
}

// AnnounceCredentials sets Settings.Credentials.
func (s *Server) AnnounceCredentials(version int) {
	s.announce(func(now *Settings) { now.Credentials = version })
}

func (s *Server) announce(change func(*Settings)) {
	s.mu.Lock()
	old, settings := s.welcome, s.welcome.Settings
	change(&settings)
	if old.Generation > 0 && old.Settings.Mode == settings.Mode && old.Settings.Credentials == settings.Credentials &&
		slices.Equal(old.Settings.ClusterCIDRs, settings.ClusterCIDRs) && slices.Equal(old.Settings.Servers, settings.Servers) {
		s.mu.Unlock()
		return
	}
	s.welcome.Generation++
	s.welcome.Settings = settings
	current := s.welcome
	s.mu.Unlock()
	for _, session := range s.allSessions() {
		go session.tell(current)
	}
	s.changed.fire()
}

// Evict ends a node's sessions and streams. The Authenticator decides whether it may return.
func (s *Server) Evict(node, why string) {
	s.mu.Lock()
	sessions := slices.Concat(s.sessions[node], s.suspended[node])
	delete(s.sessions, node)
	delete(s.suspended, node)
	delete(s.lost, node)
	s.evictions++
	s.mu.Unlock()
	for _, session := range sessions {
		session.link.endWithStreams(fmt.Errorf("%w: %s", errEvicted, why))
	}
	s.changed.fire()
}

// Changed returns a channel that is closed when an agent next comes or goes, or
// the settings change. Take it before reading the state, and take a new one each time.
func (s *Server) Changed() <-chan struct{} { return s.changed.next() }

// Agent reports whether a node's agent is connected.
func (s *Server) Agent(node string) (AgentInfo, bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.agentLocked(node)
}

// Agents lists the connected agents by node name.
func (s *Server) Agents() []AgentInfo {
	s.mu.RLock()
	agents := make([]AgentInfo, 0, len(s.sessions))
	for node := range s.sessions {
		if agent, ok := s.agentLocked(node); ok {
			agents = append(agents, agent)
		}
	}
	s.mu.RUnlock()
	slices.SortFunc(agents, func(a, b AgentInfo) int { return strings.Compare(a.Node, b.Node) })
	return agents
}

// Expected reports whether a node without a session is worth waiting for: it
// was lost a moment ago, or this server has only just started.
func (s *Server) Expected(node string) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return time.Now().Before(s.expectedUntilLocked(node))
}

func (s *Server) expectedUntilLocked(node string) time.Time {
	switch lost, wasHere := s.lost[node]; {
	case s.stopping:
		return time.Time{}
	case len(s.sessions[node]) > 0:
		return time.Now().Add(s.limits.reconnectWait)
	case wasHere:
		return lost.Add(s.limits.reconnectWait)
	}
	return s.started.Add(s.limits.reconnectWait)
}

func (s *Server) agentLocked(node string) (AgentInfo, bool) {
	session := s.pickLocked(node)
	if session == nil {
		return AgentInfo{}, false
	}
	info := AgentInfo{
		Node: node, Address: session.address, Version: session.version, Mode: s.welcome.Settings.Mode,
		Since: session.connectedAt, RTT: time.Duration(session.rtt.Load()),
		Draining: session.draining.Load(), Late: session.late(),
	}
	for _, each := range s.sessions[node] {
		info.Streams += each.link.streamCount()
	}
	return info, true
}

// pickLocked returns the newest session that is neither draining nor late, else the next best, else nil.
func (s *Server) pickLocked(node string) (best *serverSession) {
	bestRank := 0
	for _, session := range s.sessions[node] {
		if rank := session.rank(); rank > 0 && rank >= bestRank {
			best, bestRank = session, rank
		}
	}
	return best
}

func (s *Server) allSessions() (all []*serverSession) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, sessions := range s.sessions {
		all = append(all, sessions...)
	}
	for _, sessions := range s.suspended {
		all = append(all, sessions...)
	}
	return all
}

func (s *Server) streamCount() (n int) {
	for _, session := range s.allSessions() {
		n += session.link.streamCount()
	}
	return n
}

// add lists a session, and ends those that it makes stale or too many. It also
// returns what may have changed since the handshake began.
func (s *Server) add(session *serverSession) (current welcome, evictions uint64, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopping {
		return current, 0, false
	}
	// The agent has restarted or has given them up, so nothing will resume these.
	for _, old := range s.suspended[session.node] {
		old.link.end(errReplaced)
	}
	delete(s.suspended, session.node)
	var kept []*serverSession
	for _, old := range s.sessions[session.node] {
		// An agent holds one session to a server, so it has given up on any older one.
		if old.instance == session.instance {
			old.link.end(errReplaced)
		} else {
			kept = append(kept, old)
		}
	}
	if len(kept) >= s.limits.sessionsPerNode {
		kept[0].link.end(errReplaced)
		kept = kept[1:]
	}
	s.sessions[session.node] = append(kept, session)
	delete(s.lost, session.node)
	s.serving.Add(1)
	return s.welcome, s.evictions, true
}

// take removes a session from one of the server's two lists, and reports whether it was there.
func take(list map[string][]*serverSession, session *serverSession) bool {
	node := session.node
	at := slices.Index(list[node], session)
	if at < 0 {
		return false
	}
	if list[node] = slices.Delete(list[node], at, at+1); len(list[node]) == 0 {
		delete(list, node)
	}
	return true
}

func (s *Server) remove(session *serverSession) {
	s.mu.Lock()
	defer s.mu.Unlock()
	take(s.suspended, session)
	s.unlistLocked(session)
}

// unlistLocked sends a session no more dials, and reports whether it got any.
func (s *Server) unlistLocked(session *serverSession) bool {
	listed := take(s.sessions, session)
	if listed && len(s.sessions[session.node]) == 0 {
		s.expectLocked(session.node)
	}
	return listed
}

// expectLocked has dials wait for a node that has just lost its last session.
func (s *Server) expectLocked(node string) {
	now := time.Now()
	s.lost[node] = now
	time.AfterFunc(s.limits.reconnectWait, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.lost[node].Equal(now) {
			delete(s.lost, node)
		}
	})
}
