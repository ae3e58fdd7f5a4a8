package tunnel

import (
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/socket"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

const (
	// Data waits while more than outboxRoom is queued. Only control messages go
	// beyond it, so a peer that lets outboxLimit pile up has stopped reading.
	outboxRoom  = 64 << 10
	outboxLimit = 8 << 20
	// outboxStall is how long the peer may take over one outboxRoom.
	outboxStall = time.Minute
)

var errNotReading = resume.ErrNotReading

// outbox lies under a session's TLS, and its Write never waits. remotedialer
// writes from its read loop: if that could block, two ends with full sockets
// would each wait for the other to read.
type outbox struct {
	socket.Socket
	heard atomic.Bool // set by every read, cleared by the heartbeat

	mu      sync.Mutex
	backlog []byte
	queued  int           // backlog, and what flush has taken from it and not yet written
	hasRoom chan struct{} // nil while there is room; closed when there is again
	err     error
}

func (o *outbox) Read(p []byte) (int, error) {
	n, err := o.Socket.Read(p)
	if n > 0 {
		o.heard.Store(true)
	}
	return n, err
}

func (o *outbox) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.err != nil {
		return 0, o.err
	}
	rest := p
	if o.queued == 0 {
		if rest = p[o.TryWrite(p):]; len(rest) == 0 {
			return len(p), nil
		}
		go o.flush()
	}
	o.backlog = append(o.backlog, rest...)
	o.queued += len(rest)
	if o.queued > outboxLimit {
		o.failLocked(errNotReading)
		return 0, o.err
	}
	if o.queued > outboxRoom && o.hasRoom == nil {
		o.hasRoom = make(chan struct{})
	}
	return len(p), nil
}

// flush runs while anything is queued.
func (o *outbox) flush() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.queued > 0 && o.err == nil {
		chunk := o.backlog[:min(len(o.backlog), outboxRoom)]
		o.backlog = o.backlog[len(chunk):]
		o.mu.Unlock()
		_ = o.Socket.SetWriteDeadline(time.Now().Add(outboxStall))
		_, err := o.Socket.Write(chunk)
		o.mu.Lock()
		if err != nil {
			o.failLocked(err)
		}
		if o.queued -= len(chunk); o.queued <= outboxRoom {
			o.wakeLocked()
		}
	}
	o.backlog = nil
}

// full returns nil if data may be written, else a channel that says when to ask again.
func (o *outbox) full() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.hasRoom
}

func (o *outbox) wakeLocked() {
	if o.hasRoom != nil {
		close(o.hasRoom)
		o.hasRoom = nil
	}
}

func (o *outbox) failLocked(err error) {
	if o.err == nil {
		o.err = err
		o.wakeLocked()
		// Closing a proxy's TLS connection can wait.
		go o.Socket.Close()
	}
}

// Close drops whatever is still queued.
func (o *outbox) Close() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.failLocked(net.ErrClosed)
	return nil
}

// SetWriteDeadline has nothing to bound.
func (o *outbox) SetWriteDeadline(time.Time) error { return nil }
