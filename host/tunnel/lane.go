package tunnel

import (
	"context"
	"encoding/binary"
	"net"
	"time"

	"github.com/gorilla/websocket"

	"github.com/postern-project/postern/host/socket"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

// lane carries one stream's bytes on a connection of its own. TCP does the flow control.
type lane interface {
	// write may take only a part of p.
	write(p []byte) (int, error)
	closeWrite() error
	read(p []byte) (int, error)
	// next is read without a copy. The caller releases the buffer.
	next() (*socket.Buffer, error)
	// stopWriting is for when the peer reads no more.
	stopWriting()
	// interrupt makes read and write fail, and flushOut then lets what was written arrive.
	interrupt()
	flushOut(halfClose, peerSends bool, linger time.Duration)
	close()
}

// newLane returns the kind of lane that the peer knows. A resumable one is returned twice, and has yet to be given w.
func (l *link) newLane(ticket string, w *wire) (lane, *resumableLane) {
	r := l.resumable
	if r == nil {
		return newPlainLane(w), nil
	}
	lane := &resumableLane{link: l, ticket: ticket}
	lane.ctx, lane.cancel = context.WithCancel(context.Background())
	options := resume.Options{Role: resume.Lane, Heartbeat: l.limits.heartbeat, Path: &r.path, Budget: r.budget, Owner: lane}
	if r.timeout > 0 {
		// A lane is dialled only after its session is back.
		options.Timeout = r.timeout + l.limits.laneGrace
	}
	lane.conn = resume.New(options)
	r.mu.Lock()
	if r.lanes == nil {
		r.lanes = map[string]*resumableLane{}
	}
	r.lanes[ticket] = lane
	r.mu.Unlock()
	if cause := l.ended(); cause != nil {
		lane.conn.Close(cause)
	}
	return lane, lane
}

// resumableLane outlives its connections.
type resumableLane struct {
	link    *link
	ticket  string
	conn    *resume.Conn
	changed signal
	ctx     context.Context // ends with the lane
	cancel  context.CancelFunc
}

func (l *resumableLane) write(p []byte) (int, error)   { return l.conn.Write(p) }
func (l *resumableLane) closeWrite() error             { return l.conn.CloseWrite(true) }
func (l *resumableLane) read(p []byte) (int, error)    { return l.conn.Read(p) }
func (l *resumableLane) next() (*socket.Buffer, error) { return l.conn.Borrow(plainBuffers) }
func (l *resumableLane) stopWriting()                  { l.conn.Acknowledged(resume.Unwanted) }
func (l *resumableLane) close()                        { l.conn.Close(net.ErrClosed) }

// interrupt tells the peer itself, since the end of the carrier does not reach one that has closed it too.
func (l *resumableLane) interrupt() {
	l.conn.Interrupt()
	l.Acknowledge(resume.Unwanted)
}

// flushOut needs no limit: the peer either reads, or closes the stream, or loses the session.
func (l *resumableLane) flushOut(halfClose, _ bool, _ time.Duration) {
	_ = l.conn.CloseWrite(halfClose)
	l.conn.AwaitDelivery()
}

// Acknowledge uses the session, in an unsolicited pong: the count, then the ticket.
func (l *resumableLane) Acknowledge(received uint64) {
	l.link.control(websocket.PongMessage, append(binary.BigEndian.AppendUint64(nil, received), l.ticket...))
}

func (l *resumableLane) HeartbeatAnswered(time.Duration) {}

func (l *resumableLane) StateChanged() {
	if state, _ := l.conn.State(); state == resume.Ended {
		l.cancel()
		r := l.link.resumable
		r.mu.Lock()
		delete(r.lanes, l.ticket)
		r.mu.Unlock()
	}
	l.changed.fire()
}
