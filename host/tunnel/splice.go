package tunnel

import (
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/postern-project/postern/host/socket"
)

// socketBuffers is for streams on the session: each stalled one holds a buffer, so they are small.
var socketBuffers = socket.NewPool(maxPayload)

// Splice copies between client and s, both ways and with half-close, until both
// directions have ended or either side is gone. It closes both. It is fastest,
// and notices a vanished client best, if client is a bare *net.UnixConn or *net.TCPConn.
func Splice(client net.Conn, s *Stream) (up, down int64) {
	(&splice{sock: socket.New(client), stream: s, toClient: true}).run()
	return s.Traffic()
}

// splice joins a stream to the client's socket on the server, or the target's on the agent.
type splice struct {
	sock     socket.Socket
	stream   *Stream
	toClient bool

	mu        sync.Mutex
	watch     *time.Timer // nil once the splice is over
	collected bool        // the socket's side has been read to its end
	progress  int64
	stalled   time.Duration
}

func (p *splice) run() {
	s := p.stream
	s.mu.Lock()
	s.sink = &p.sock
	if s.sendErr != nil {
		s.stopSendingLocked(s.sendErr)
	}
	s.mu.Unlock()
	p.mu.Lock()
	p.watch = time.AfterFunc(p.watchInterval(), p.check)
	p.mu.Unlock()

	delivered := make(chan bool, 1)
	go func() { delivered <- p.deliver() }()
	p.collect()
	whole := <-delivered

	p.mu.Lock()
	p.watch.Stop()
	p.watch = nil
	p.mu.Unlock()
	if whole {
		_ = p.sock.Close()
	} else {
		p.sock.Reset()
	}
	s.finish(false)
}

// collect copies from the socket to the stream.
func (p *splice) collect() {
	s, pool := p.stream, socketBuffers
	for {
		buf, err := p.sock.Borrow(pool)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			if !s.isOver() {
				s.finish(false)
			}
			return
		}
		full := len(buf.Bytes) == cap(buf.Bytes)
		if s.writeBuffer(buf) != nil {
			return
		}
		if full && pool == socketBuffers && s.Moved() {
			pool = plainBuffers
		}
	}
	// A client that has gone needs no half-close, which saves the target's answer to it.
	if p.toClient && !s.Moved() && p.sock.HungUp() {
		_ = s.Close()
		return
	}
	_ = s.CloseWrite()
	p.mu.Lock()
	p.collected = true
	p.mu.Unlock()
}

// deliver copies from the stream to the socket, and reports whether it reached a clean end.
func (p *splice) deliver() bool {
	streamErr, sockErr := p.stream.drainTo(p.sock)
	switch {
	case sockErr != nil:
		// A target may answer and hang up before it has read all: collect still passes that on.
		if p.toClient {
			p.stream.finish(false)
		}
		return false
	case !errors.Is(streamErr, io.EOF):
		p.stream.finish(false)
		return false
	}
	if errors.Is(p.sock.CloseWrite(), errors.ErrUnsupported) {
		_ = p.stream.Close()
	}
	return true
}

func (p *splice) watchInterval() time.Duration { return p.stream.link.limits.linger / 10 }

// check ends a splice that would otherwise wait for ever on a target that
// neither reads nor closes, on behalf of a client that has gone.
func (p *splice) check() {
	p.mu.Lock()
	if p.watch == nil {
		p.mu.Unlock()
		return
	}
	p.watch.Reset(p.watchInterval())
	sent, received := p.stream.Traffic()
	abandoned := p.toClient && p.sock.HungUp() || !p.toClient && p.stream.isOver()
	if p.stalled += p.watchInterval(); !abandoned || sent+received != p.progress || p.stream.suspended() {
		p.stalled, p.progress = 0, sent+received
	}
	stuck, done := p.stalled >= p.stream.link.limits.linger, abandoned && p.toClient && p.collected
	p.mu.Unlock()
	if stuck {
		// Else each end would wait its own turn for the same target.
		p.stream.sendControl(frameAbort, nil)
		p.stream.abort()
	}
	if stuck || done {
		p.stream.finish(false)
	}
}

// drainTo writes to sock whatever pump could not, then whatever comes on the lane.
func (s *Stream) drainTo(sock socket.Socket) (streamErr, sockErr error) {
	s.mu.Lock()
	lane, streamErr := s.awaitLocked()
	for lane == nil && streamErr == nil {
		data := s.inbox[:min(len(s.inbox), initialWindow)]
		if s.inbox = s.inbox[len(data):]; len(s.inbox) == 0 {
			s.inbox = nil
		}
		s.delivering = true
		s.mu.Unlock()
		if _, err := sock.Write(data); err != nil {
			return nil, err
		}
		s.mu.Lock()
		s.delivering = false
		s.consumeLocked(len(data))
		lane, streamErr = s.awaitLocked()
	}
	s.mu.Unlock()

	pace := clientPace{since: time.Now()}
	pace.client, _ = sock.Conn.(*net.UnixConn)
	for streamErr == nil && sockErr == nil {
		var buf *socket.Buffer
		if buf, streamErr = lane.next(); streamErr == nil {
			var n int
			n, sockErr = sock.Write(buf.Bytes)
			buf.Release()
			s.countReceived(n)
			pace.took(n)
		}
	}
	return streamErr, sockErr
}
