package tunnel

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/postern-project/postern/host/plaintext"
)

const laneAccepted = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + laneProtocol + "\r\n\r\n"

// A move takes four steps, and until the third nothing depends on the lane:
//
//  1. The server sends frameMove with a ticket.
//  2. The agent dials, and presents its credentials and the ticket.
//  3. Having read the 101, the agent sends frameMoved. Otherwise it sends frameStay.
//  4. The server answers frameMoved with its own.
//
// Each direction switches at its own frameMoved, so no byte is lost or reordered.

// laneOffers counts lanes from step 1 until their stream ends.
type laneOffers struct {
	mu       sync.Mutex
	byStream map[*Stream]*laneOffer
	byTicket map[string]*laneOffer
}

type laneOffer struct {
	ticket  string
	session *serverSession
	stream  *Stream
	next    uint64 // the lowest attempt that is still accepted
}

// laneQuota is a session's share of laneOffers, and is guarded by its lock.
type laneQuota struct {
	used        int
	pausedUntil time.Time
}

// issue returns an empty ticket if the stream has to stay.
func (o *laneOffers) issue(ss *serverSession, s *Stream) (ticket string) {
	limits := ss.link.limits
	o.mu.Lock()
	defer o.mu.Unlock()
	if ss.lanes.used >= limits.lanes || len(o.byStream) >= limits.lanesPerServer ||
		time.Now().Before(ss.lanes.pausedUntil) || !s.beginMove() {
		return ""
	}
	if o.byStream == nil {
		o.byStream, o.byTicket = map[*Stream]*laneOffer{}, map[string]*laneOffer{}
	}
	offer := &laneOffer{ticket: rand.Text(), session: ss, stream: s}
	o.byStream[s], o.byTicket[offer.ticket] = offer, offer
	ss.lanes.used++
	return offer.ticket
}

// useTicket works only for the node that was given the ticket, and only once with each attempt.
// Attempt 0 opens the lane, and later ones resume it.
func (o *laneOffers) useTicket(ticket, node string, attempt uint64) *Stream {
	o.mu.Lock()
	defer o.mu.Unlock()
	offer := o.byTicket[ticket]
	if offer == nil || offer.session.node != node || attempt < offer.next {
		return nil
	}
	offer.next = attempt + 1
	return offer.stream
}

func (o *laneOffers) withdraw(s *Stream) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if offer := o.byStream[s]; offer != nil {
		delete(o.byStream, s)
		delete(o.byTicket, offer.ticket)
		offer.session.lanes.used--
	}
}

// pause stops a session's offers for a while, and reports whether they were running.
func (o *laneOffers) pause(ss *serverSession) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	now := time.Now()
	running := now.After(ss.lanes.pausedUntil)
	ss.lanes.pausedUntil = now.Add(ss.link.limits.laneRetry)
	return running
}

func (o *laneOffers) count() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.byStream)
}

func (ss *serverSession) bulk(s *Stream) {
	if ticket := ss.server.lanes.issue(ss, s); ticket != "" {
		s.sendControl(frameMove, []byte(ticket))
	}
}

func (ss *serverSession) onLaneFrame(s *Stream, kind frameKind, payload []byte) error {
	server := ss.server
	if kind == frameMoved {
		server.metrics.moved.Inc()
		go s.switchToLane()
		return nil
	}
	if kind != frameStay {
		return fmt.Errorf("%w: an agent asked for a lane", errProtocol)
	}
	first := server.lanes.pause(ss)
	if !s.abandonMove() {
		return fmt.Errorf("%w: it declined a lane that was not on offer", errProtocol)
	}
	server.lanes.withdraw(s)
	server.metrics.stayed.Inc()
	if first {
		server.log.Warn("Tunnel agent cannot open a second connection, so its bulk streams are slower; let the node open several to this port",
			"node", ss.node, "error", plaintext.Line(string(payload), maxDetail))
	}
	return nil
}

func (s *Server) serveLane(w http.ResponseWriter, r *http.Request) {
	node, ok := s.authenticated(w, r)
	if !ok {
		return
	}
	// A balancer may have sent the agent here in place of the server that it wants.
	if r.URL.Query().Get("server") != string(s.id) {
		decline(w, http.StatusMisdirectedRequest, "this is another server")
		return
	}
	ticket := r.Header.Get(ticketHeader)
	attempt, _ := strconv.ParseUint(r.Header.Get(attemptHeader), 10, 32)
	stream := s.lanes.useTicket(ticket, node, attempt)
	var resumable *resumableLane
	if stream != nil && attempt > 0 {
		resumable = stream.link.resumable.lane(ticket)
	}
	if stream == nil || attempt > 0 && resumable == nil {
		decline(w, http.StatusGone, "no stream of this node waits for that ticket")
		return
	}
	c, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	wire, err := newLaneWire(c)
	if err != nil {
		return
	}
	if attempt == 0 {
		var opened lane
		if opened, resumable = stream.link.newLane(ticket, wire); !stream.attach(opened) {
			opened.close()
			wire.Close()
			return
		}
	}
	// If this fails, the agent does not get it, and tries again or says that the stream stays.
	_, _ = io.WriteString(wire.tls, laneAccepted)
	if resumable != nil {
		_ = resumable.conn.Attach(wire)
	}
}
