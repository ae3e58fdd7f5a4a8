package tunnel

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"
	"github.com/rancher/remotedialer"

	"github.com/postern-project/postern/host/socket"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

// websocketReadBuffer need only hold headers: TLS buffers below it, and larger reads bypass it.
const websocketReadBuffer = 512

var (
	errSilent     = resume.ErrSilent
	errPeerClosed = resume.ErrPeerClosed

	// websocketBuffers keeps idle sessions from holding a write buffer each.
	websocketBuffers sync.Pool
)

// role is what differs between the two ends of a session. No method may wait:
// they are called from the loops that keep a session's buffers empty.
type role interface {
	// beat is called at each heartbeat of a session that cannot resume.
	beat()
	// connectionChanged and heartbeatAnswered are for a session that can.
	connectionChanged()
	heartbeatAnswered(time.Duration)
	// carried counts a stream's data, on the session or on a lane.
	carried(sent, received int)
	// bulk reports a stream that deserves a lane.
	bulk(*Stream)
	// onLaneFrame handles frameMove, frameMoved and frameStay.
	onLaneFrame(s *Stream, kind frameKind, payload []byte) error
	// released is called once a stream holds nothing any more.
	released(*Stream)
}

// link is what both ends of a session have in common.
type link struct {
	limits *limits
	role   role
	ws     *websocket.Conn
	// Either outbox is set, for a peer that cannot resume, or resumable.
	outbox    *outbox
	resumable *resumable
	session   *remotedialer.Session
	// turn lets one stream at a time write data, first come first served.
	turn  chan struct{}
	grown atomic.Int64 // how much of limits.windowBudget is in use

	mu        sync.Mutex
	streams   map[*Stream]struct{}
	beatTimer *time.Timer
	silent    int   // heartbeats since the last byte
	cause     error // why the session ended; nil while it lives
}

func newLink(limits *limits, role role) *link {
	return &link{limits: limits, role: role, turn: make(chan struct{}, 1), streams: map[*Stream]struct{}{}}
}

// open takes over ws, which lies on under. If accept is nil, a peer that asks for a connection loses the session.
func (l *link) open(ws *websocket.Conn, under *websocketConn, accept remotedialer.Dialer) error {
	l.ws = ws
	if l.resumable != nil {
		under.Conn = resumedConn{conn: l.resumable.Conn}
	} else if err := supervisor.Underlay(under.Conn, func(network net.Conn) net.Conn {
		l.outbox = &outbox{Socket: socket.New(network)}
		return l.outbox
	}); err != nil {
		_ = ws.Close()
		return err
	}
	l.session = remotedialer.NewClientSessionWithDialer(func(string, string) bool { return accept != nil }, ws, accept)
	// Our heartbeat replaces the deadline and the handlers that remotedialer has just set.
	_ = ws.SetReadDeadline(time.Time{})
	ws.SetPingHandler(nil)
	ws.SetPongHandler(nil)
	ws.SetReadLimit(maxMessage)
	return nil
}

// serve reads the session until it ends, and returns why it did. The caller then calls dropCarriers.
func (l *link) serve() error {
	if l.resumable == nil {
		l.mu.Lock()
		l.beatTimer = time.AfterFunc(l.limits.heartbeat, l.beat)
		l.mu.Unlock()
		defer l.beatTimer.Stop()
	}

	// A context that is already done stops remotedialer's pings, and with them
	// its periodic sync, which would close any stream being opened at that moment.
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, err := l.session.Serve(ctx)
	if _, closed := errors.AsType[*websocket.CloseError](err); closed {
		err = errPeerClosed
	}
	l.end(err)
	return l.ended()
}

// dropCarriers cuts the streams of a session that has ended.
func (l *link) dropCarriers() { l.session.Close() }

// end makes serve return. The first cause is kept.
func (l *link) end(cause error) {
	l.mu.Lock()
	if l.cause == nil {
		l.cause = cause
	}
	cause = l.cause
	l.mu.Unlock()
	if l.resumable != nil {
		l.resumable.close(cause)
	} else {
		_ = l.outbox.Close()
	}
}

// ended returns nil while the session lives.
func (l *link) ended() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cause
}

// beat counts beats rather than time, so that a process that was itself held up does not blame its peers.
func (l *link) beat() {
	l.mu.Lock()
	if l.silent++; l.outbox.heard.Swap(false) {
		l.silent = 0
	}
	dead := l.silent >= silentBeats
	if l.cause == nil {
		l.beatTimer.Reset(l.limits.heartbeat)
	}
	l.mu.Unlock()
	if dead {
		l.end(errSilent)
		return
	}
	l.role.beat()
}

// control sends a websocket control message. A failure ends the session anyway.
func (l *link) control(kind int, payload []byte) {
	l.promptly(func() { _ = l.ws.WriteControl(kind, payload, time.Time{}) })
}

// promptly sends at once what write writes. All else, such as the three messages
// with which remotedialer closes a carrier, goes with the next packet or a moment later.
func (l *link) promptly(write func()) {
	if l.resumable == nil {
		write()
		return
	}
	l.resumable.Promptly(write)
}

// sendClose asks the peer to end the session once it has read all that came before.
func (l *link) sendClose() {
	l.control(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseGoingAway, ""))
}

// noDeadline has a zero deadline, which makes remotedialer write in the
// caller's goroutine. The outbox never waits, so there is nothing to bound.
type noDeadline struct{ context.Context }

func (noDeadline) Deadline() (time.Time, bool) { return time.Time{}, true }

func (l *link) openCarrier(network, address string) (carrier io.ReadWriteCloser, err error) {
	l.promptly(func() { carrier, err = l.session.Dial(noDeadline{context.Background()}, network, address) })
	return carrier, err
}

// admit counts s against the limit on streams, unless that is reached.
func (l *link) admit(s *Stream) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.streams) >= l.limits.streams {
		return false
	}
	l.streams[s] = struct{}{}
	return true
}

func (l *link) release(s *Stream) {
	l.mu.Lock()
	delete(l.streams, s)
	l.mu.Unlock()
	l.role.released(s)
}

func (l *link) streamCount() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.streams)
}

// endWithStreams ends the session, and also the streams that could have finished without it.
func (l *link) endWithStreams(cause error) {
	l.end(cause)
	l.mu.Lock()
	streams := slices.Collect(maps.Keys(l.streams))
	l.mu.Unlock()
	for _, s := range streams {
		s.cut(cause)
	}
}

// room returns how much data to write at once, or else a channel that says when to ask again.
func (l *link) room() (int, <-chan struct{}) {
	if l.resumable == nil {
		return maxPayload, l.outbox.full()
	}
	return l.resumable.Room(false)
}

// roomAhead reports whether a small write may go now, ahead of other streams' bulk.
func (l *link) roomAhead() bool {
	if l.resumable == nil {
		return false
	}
	_, full := l.resumable.Room(true)
	return full == nil
}

// growWindow takes n bytes from the budget, if it has them.
func (l *link) growWindow(n int) bool {
	if l.grown.Add(int64(n)) > int64(l.limits.windowBudget) {
		l.grown.Add(int64(-n))
		return false
	}
	return true
}
