package tunnel

import (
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
	ws, err := upgrader.Upgrade(w, r, http.Header{welcomeHeader: {encodeHeader(handshake)}})
	if err != nil {
		return
	}
	session := &serverSession{
		server: s, node: node, address: r.RemoteAddr, since: time.Now(),
		instance: plaintext.Line(agent.Instance, 64), version: plaintext.Line(agent.Version, 64),
	}
	if session.link, err = newLink(ws, &s.limits, session, nil); err != nil {
		s.log.Error("Tunnel server cannot take a session", "node", node, "error", err)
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

func (ss *serverSession) serve() {
	s := ss.server
	defer s.serving.Done()
	ss.link.ws.SetPingHandler(ss.onPing)
	ss.link.ws.SetPongHandler(ss.onPong)
	s.log.Info("Tunnel agent connected", "node", ss.node, "address", ss.address, "version", ss.version)
	s.changed.fire()
	ss.beat() // the agent takes the first ping to mean that it is listed

	cause := ss.link.serve()
	s.remove(ss)
	ss.link.dropCarriers()
	s.changed.fire()
	s.metrics.sessionEnded(cause)
	s.log.Info("Tunnel agent disconnected", "node", ss.node, "address", ss.address, "cause", cause)
}

func (ss *serverSession) beat() {
	now := max(int64(time.Since(ss.since)), 1)
	ss.pingedAt.CompareAndSwap(0, now)
	ss.link.control(websocket.PingMessage, binary.BigEndian.AppendUint64(nil, uint64(now)))
}

func (ss *serverSession) onPong(payload string) error {
	if len(payload) != 8 {
		return nil
	}
	sent, now := int64(binary.BigEndian.Uint64([]byte(payload))), int64(time.Since(ss.since))
	if sent > 0 && sent <= now && ss.pingedAt.Swap(0) != 0 {
		ss.rtt.Store(now - sent)
		ss.server.metrics.heartbeat.Observe(time.Duration(now - sent).Seconds())
	}
	return nil
}

func (ss *serverSession) onPing(payload string) error {
	if payload == noticeDraining && !ss.draining.Swap(true) {
		ss.server.log.Info("Tunnel agent is draining", "node", ss.node, "address", ss.address)
	}
	ss.link.control(websocket.PongMessage, []byte(payload))
	return nil
}

func (ss *serverSession) late() bool {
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
