package tunnel

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

const (
	// noticeDraining, in an agent's ping, says that it is stopping.
	noticeDraining = "draining"
	// closeWait is how long an end that is stopping waits for the other to close the session.
	closeWait = time.Second
	// lateAfter, plus two round trips, is how long a heartbeat may take.
	lateAfter = time.Second
)

var upgrader = websocket.Upgrader{
	HandshakeTimeout: 10 * time.Second,
	Subprotocols:     []string{sessionProtocol},
	ReadBufferSize:   websocketReadBuffer,
	WriteBufferSize:  maxMessage,
	WriteBufferPool:  &websocketBuffers,
}

// serverSession is the server's end of a session.
type serverSession struct {
	server                           *Server
	link                             *link
	node, instance, version, address string
	since                            time.Time

	rtt      atomic.Int64
	pingedAt atomic.Int64 // since since, of the oldest unanswered ping; 0 if there is none
	draining atomic.Bool
	closing  atomic.Bool // it takes no more dials
	lanes    laneQuota

	secret      string // names the session in a resumeRequest; empty if it cannot resume
	attempt     uint64 // of the last request; guarded by the server's mu, as are address and connectedAt
	connectedAt time.Time
	// connection is that of the session's present connection, or of its last.
	connection atomic.Pointer[connection]

	mu        sync.Mutex
	pending   int
	pendingTo map[string]int // by address
}

// authenticated answers the request itself if it returns false.
func (s *Server) authenticated(w http.ResponseWriter, r *http.Request) (string, bool) {
	node, err := s.authenticate(r)
	if err == nil {
		return node, true
	}
	status := http.StatusUnauthorized
	if errors.Is(err, ErrTryLater) {
		status = http.StatusServiceUnavailable
	}
	s.metrics.rejected.Inc()
	s.log.Debug("Tunnel server rejected an agent", "address", r.RemoteAddr, "error", err)
	decline(w, status, err.Error())
	return "", false
}

func decline(w http.ResponseWriter, status int, why string) {
	w.Header().Set("Connection", "close")
	http.Error(w, plaintext.Line(why, maxDetail), status)
}

func (s *Server) serveSession(w http.ResponseWriter, r *http.Request) {
	s.mu.RLock()
	handshake, evictions, stopping := s.welcome, s.evictions, s.stopping
	s.mu.RUnlock()
	node, ok := s.authenticated(w, r)
	if !ok {
		return
	}
	agent, err := decodeHeader[hello](r.Header.Get(helloHeader))
	switch {
	case err != nil || agent.Instance == "" || !slices.Contains(websocket.Subprotocols(r), sessionProtocol):
		decline(w, http.StatusBadRequest, "this server speaks "+sessionProtocol+": run the same version of Postern on the agent")
		return
	case stopping:
		decline(w, http.StatusServiceUnavailable, errStopping.Error())
		return
	case slices.Contains(agent.Have, string(s.id)):
		decline(w, http.StatusConflict, "the agent already has a session to this server")
		return
	}
	var session *serverSession
	if agent.Resumable != nil {
		if session, err = s.claim(node, agent); err != nil {
			s.metrics.resumes.WithLabelValues(resumeRefused).Inc()
			decline(w, http.StatusForbidden, err.Error())
			return
		}
	}
	resumed := session != nil
	if !resumed {
		session = s.newSession(node, agent, r.RemoteAddr)
	}
	answer := handshake
	if session.secret != "" {
		answer.Resumable = &resumeTerms{Secret: session.secret, Timeout: session.link.resumable.timeout}
	}
	under := &websocketConn{}
	ws, err := upgrader.Upgrade(hijacker{w, under}, r, http.Header{welcomeHeader: {encodeHeader(answer)}})
	if err != nil {
		return
	}
	network := under.Conn
	if resumed {
		session.resume(network, handshake.Generation)
		return
	}
	if err := session.link.open(ws, under, nil); err != nil {
		s.log.Error("Tunnel server cannot take a session", "node", node, "error", err)
		return
	}
	if session.secret != "" && session.link.attach(network) != nil {
		session.link.end(errPeerClosed)
		return
	}
	current, evictionsNow, ok := s.add(session)
	if !ok {
		session.link.end(errStopping)
		return
	}
	// An eviction between the check and the listing would have missed this session.
	if evictionsNow != evictions {
		if _, err := s.authenticate(r); err != nil {
			session.link.endWithStreams(errEvicted)
		}
	}
	if current.Generation != handshake.Generation {
		go session.tell(current)
	}
	// The handler returns, so that an idle session holds none of the HTTP server's memory.
	go session.serve()
}

func (s *Server) newSession(node string, agent hello, address string) *serverSession {
	ss := &serverSession{
		server: s, node: node, address: address, since: time.Now(), connectedAt: time.Now(),
		instance: plaintext.Line(agent.Instance, 64), version: plaintext.Line(agent.Version, 64),
	}
	ss.connection.Store(newConnection())
	ss.link = newLink(&s.limits, ss)
	if offer := agent.Resumable; offer != nil {
		timeout := s.limits.resume
		if offer.Timeout != nil {
			timeout = min(timeout, max(*offer.Timeout, 0))
		}
		ss.secret = rand.Text()
		ss.link.makeResumable(resume.ServerSession, timeout, &s.unacknowledged)
	}
	return ss
}

func (ss *serverSession) serve() {
	s := ss.server
	defer s.serving.Done()
	ss.link.ws.SetPingHandler(ss.onPing)
	ss.link.ws.SetPongHandler(ss.onPong)
	s.log.Info("Tunnel agent connected", "node", ss.node, "address", ss.remoteAddress(), "version", ss.version)
	s.changed.fire()
	ss.beat() // the agent takes the first ping to mean that it is listed
	ss.connectionChanged()

	cause := ss.link.serve()
	s.remove(ss)
	streams := ss.link.streamCount()
	ss.link.dropCarriers()
	s.changed.fire()
	if !ss.reportLoss(ss.connection.Load(), cause) && streams > 0 {
		s.metrics.resumes.WithLabelValues(resumeFailed).Inc()
		s.log.Warn("Tunnel agent did not resume its session, so its streams are cut", "node", ss.node, "streams", streams, "cause", cause)
	}
}

func (ss *serverSession) beat() {
	now := max(int64(time.Since(ss.since)), 1)
	ss.pingedAt.CompareAndSwap(0, now)
	ss.link.control(websocket.PingMessage, binary.BigEndian.AppendUint64(nil, uint64(now)))
}

func (ss *serverSession) onPong(payload string) error {
	if ss.link.resumable != nil {
		ss.link.resumable.onPong(payload)
		return nil
	}
	if len(payload) != 8 {
		return nil
	}
	sent, now := int64(binary.BigEndian.Uint64([]byte(payload))), int64(time.Since(ss.since))
	if sent > 0 && sent <= now && ss.pingedAt.Swap(0) != 0 {
		ss.heartbeatAnswered(time.Duration(now - sent))
	}
	return nil
}

func (ss *serverSession) heartbeatAnswered(roundTrip time.Duration) {
	ss.rtt.Store(int64(roundTrip))
	ss.server.metrics.heartbeat.Observe(roundTrip.Seconds())
}

func (ss *serverSession) onPing(payload string) error {
	if payload == noticeDraining && !ss.draining.Swap(true) {
		ss.server.log.Info("Tunnel agent is draining", "node", ss.node, "address", ss.remoteAddress())
	}
	ss.link.control(websocket.PongMessage, []byte(payload))
	return nil
}

func (ss *serverSession) late() bool {
	if r := ss.link.resumable; r != nil {
		return r.Silence() > ss.link.limits.heartbeat+2*time.Duration(ss.rtt.Load())+lateAfter
	}
	pinged := ss.pingedAt.Load()
	return pinged != 0 && time.Since(ss.since) > time.Duration(pinged+2*ss.rtt.Load())+lateAfter
}

// rank orders a node's sessions by fitness for a new dial. 0 is unfit.
func (ss *serverSession) rank() int {
	switch {
	case ss.closing.Load():
		return 0
	case ss.late():
		return 1
	case ss.draining.Load():
		return 2
	}
	return 3
}

// tell sends changed settings on a carrier of their own. If that fails, the next handshake has them.
func (ss *serverSession) tell(current welcome) {
	carrier, err := ss.link.openCarrier(networkSettings, "")
	if err != nil {
		return
	}
	// Nothing reads this carrier, so an agent must not be able to keep it open.
	defer time.AfterFunc(closeWait, func() { _ = carrier.Close() }).Stop()
	defer carrier.Close()
	text, _ := json.Marshal(current)
	for chunk := range slices.Chunk(text, maxPayload) {
		if _, err := carrier.Write(chunk); err != nil {
			return
		}
	}
}

func (ss *serverSession) carried(sent, received int) {
	if sent > 0 {
		ss.server.metrics.sent.Add(float64(sent))
	}
	if received > 0 {
		ss.server.metrics.received.Add(float64(received))
	}
}

func (ss *serverSession) released(s *Stream) {
	ss.server.lanes.withdraw(s)
	ss.server.released.fire()
}
