package tunnel

import (
	"bufio"
	"encoding/binary"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

// resumable is what a link has if both ends can resume. The websocket, and so
// remotedialer and every carrier, lie on its Conn and never see an outage.
type resumable struct {
	*resume.Conn
	role    role
	timeout time.Duration
	path    resume.Path
	budget  *resume.Budget

	mu    sync.Mutex
	lanes map[string]*resumableLane // by ticket
}

func (l *link) makeResumable(as resume.Role, timeout time.Duration, budget *resume.Budget) {
	r := &resumable{role: l.role, timeout: timeout, budget: budget}
	r.Conn = resume.New(resume.Options{Role: as, Heartbeat: l.limits.heartbeat, Timeout: timeout, Path: &r.path, Budget: budget, Owner: r})
	l.resumable = r
}

// attach makes c, which has just carried a handshake, the session's connection.
func (l *link) attach(c net.Conn) error {
	wire, err := newSessionWire(c)
	if err != nil {
		return err
	}
	return l.resumable.Attach(wire)
}

// suspended reports whether the session waits for a new connection.
func (l *link) suspended() bool { return l.resumable != nil && isDown(l.resumable.Conn) }

func isDown(c *resume.Conn) bool {
	state, _ := c.State()
	return state == resume.Down || state == resume.Attaching
}

func (r *resumable) StateChanged()                             { r.role.connectionChanged() }
func (r *resumable) HeartbeatAnswered(roundTrip time.Duration) { r.role.heartbeatAnswered(roundTrip) }

// Acknowledge is never called for a session.
func (r *resumable) Acknowledge(uint64) {}

// onPong takes what resumableLane.Acknowledge sent.
func (r *resumable) onPong(payload string) {
	if len(payload) <= 8 {
		return
	}
	if lane := r.lane(payload[8:]); lane != nil {
		lane.conn.Acknowledged(binary.BigEndian.Uint64([]byte(payload)))
	}
}

// lane returns nil if there is none. r may be nil, as for allLanes.
func (r *resumable) lane(ticket string) *resumableLane {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.lanes[ticket]
}

func (r *resumable) allLanes() []*resumableLane {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.lanes))
}

// close ends the lanes too, which get no acknowledgements without the session.
func (r *resumable) close(cause error) {
	r.Close(cause)
	for _, lane := range r.allLanes() {
		lane.conn.Close(cause)
	}
}

// websocketConn is a websocket's connection: TLS for the handshake, and then
// perhaps a resumedConn. The handshake's answer ends a TLS record, and a read
// returns no more than one, so the websocket has buffered nothing by then.
type websocketConn struct{ net.Conn }

// hijacker puts a websocketConn under the server's websocket.
type hijacker struct {
	http.ResponseWriter
	under *websocketConn
}

func (h hijacker) Hijack() (_ net.Conn, buffers *bufio.ReadWriter, err error) {
	h.under.Conn, buffers, err = http.NewResponseController(h.ResponseWriter).Hijack()
	return h.under, buffers, err
}

// resumedConn has no deadlines, since the heartbeat bounds every wait.
type resumedConn struct {
	net.Conn // nil: the websocket uses only the methods below
	conn     *resume.Conn
}

func (c resumedConn) Read(p []byte) (int, error)       { return c.conn.Read(p) }
func (c resumedConn) Write(p []byte) (int, error)      { return c.conn.Write(p) }
func (c resumedConn) SetReadDeadline(time.Time) error  { return nil }
func (c resumedConn) SetWriteDeadline(time.Time) error { return nil }

func (c resumedConn) Close() error {
	c.conn.Close(net.ErrClosed)
	return nil
}
