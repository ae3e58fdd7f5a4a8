package tunnel

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/socket"
	"github.com/postern-project/postern/host/supervisor"
)

const (
	// laneBatch is how much is encrypted for one write to the network, or decrypted from one read.
	laneBatch = 256 << 10
	// recordOverhead is more than TLS adds to a batch.
	recordOverhead = laneBatch / 256
)

var (
	plainBuffers  = socket.NewPool(laneBatch)
	recordBuffers = socket.NewPool(laneBatch + recordOverhead)

	errLaneLost = errors.New("its own connection ended early")
	// errDrained tells crypto/tls that no more has arrived. It takes a time-out as no reason to give up.
	errDrained = os.ErrDeadlineExceeded
)

// lane is a TLS connection that carries one stream's bytes as they are. TCP does
// the flow control, and TLS's close_notify is the half-close.
type lane struct {
	tls   *tls.Conn
	batch *batcher
	// interrupted makes read and write fail, and so frees the locks below for flushOut.
	interrupted atomic.Bool

	writeMu sync.Mutex

	readMu  sync.Mutex
	plain   *socket.Buffer // decrypted, and read up to offset; nil if there is nothing
	offset  int
	readErr error
}

// newLane takes over c, which nobody has read past the HTTP exchange.
func newLane(c net.Conn) (*lane, error) {
	l := &lane{}
	err := supervisor.Underlay(c, func(network net.Conn) net.Conn {
		l.batch = &batcher{Socket: socket.New(network)}
		return l.batch
	})
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	l.tls = c.(*tls.Conn)
	l.batch.TuneForBulk()
	return l, l.batch.SetDeadline(time.Time{})
}

// write sends one batch at most.
func (l *lane) write(p []byte) (int, error) {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	if l.interrupted.Load() {
		return 0, net.ErrClosed
	}
	p = p[:min(len(p), laneBatch)]
	l.batch.gather()
	_, err := l.tls.Write(p)
	if err = errors.Join(err, l.batch.flush()); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (l *lane) closeWrite() error {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	return l.tls.CloseWrite()
}

func (l *lane) read(p []byte) (int, error) {
	l.readMu.Lock()
	defer l.readMu.Unlock()
	if l.plain == nil {
		plain, err := l.nextLocked()
		if err != nil {
			return 0, err
		}
		l.plain, l.offset = plain, 0
	}
	n := copy(p, l.plain.Bytes[l.offset:])
	if l.offset += n; l.offset == len(l.plain.Bytes) {
		l.plain.Release()
		l.plain = nil
	}
	return n, nil
}

// next is read without the copy. The caller releases the buffer.
func (l *lane) next() (*socket.Buffer, error) {
	l.readMu.Lock()
	defer l.readMu.Unlock()
	if plain := l.plain; plain != nil {
		plain.Bytes, l.plain = plain.Bytes[:copy(plain.Bytes, plain.Bytes[l.offset:])], nil
		return plain, nil
	}
	return l.nextLocked()
}

// nextLocked decrypts all the records that have arrived, waiting only if there are none.
func (l *lane) nextLocked() (*socket.Buffer, error) {
	for l.readErr == nil {
		if l.interrupted.Load() {
			return nil, net.ErrClosed
		}
		plain, filled := plainBuffers.Get(), 0
		var err error
		for err == nil && filled < len(plain.Bytes) {
			var n int
			n, err = l.tls.Read(plain.Bytes[filled:])
			filled += n
		}
		if !errors.Is(err, errDrained) {
			l.readErr = err
		}
		if filled > 0 {
			plain.Bytes = plain.Bytes[:filled]
			return plain, nil
		}
		plain.Release()
		if l.readErr == nil {
			l.readErr = l.batch.fill()
		}
	}
	return nil, l.readErr
}

func (l *lane) stopWriting() { _ = l.batch.Socket.SetWriteDeadline(longAgo) }

func (l *lane) interrupt() {
	l.interrupted.Store(true)
	_ = l.batch.SetDeadline(longAgo)
}

// flushOut lets what was written to an interrupted lane arrive. Closing a socket
// on unread data would reset it and drop that, so if the peer may still be
// sending, this reads on until it has stopped.
func (l *lane) flushOut(halfClose, peerSends bool, linger time.Duration) {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	l.readMu.Lock()
	defer l.readMu.Unlock()
	_ = l.batch.SetDeadline(time.Now().Add(linger))
	if halfClose {
		_ = l.tls.CloseWrite()
	}
	if l.readErr != nil && peerSends && !errors.Is(l.readErr, os.ErrDeadlineExceeded) {
		return
	}
	_ = l.batch.CloseWrite()
	_, _ = io.Copy(io.Discard, l.batch.Conn)
}

func (l *lane) close() { _ = l.batch.Close() }

// batcher lies under a lane's TLS, which on its own makes a system call for each 16 KiB record.
type batcher struct {
	socket.Socket

	in     *socket.Buffer // arrived, and read up to offset; guarded by the lane's readMu
	offset int

	mu     sync.Mutex     // TLS also writes while it reads, to answer a key update
	out    *socket.Buffer // nil unless gathering
	broken error          // a write stopped midway, so no further record may follow
}

// fill waits for the network. Its end is never io.EOF, which is kept for close_notify.
func (b *batcher) fill() (err error) {
	b.offset = 0
	if b.in, err = b.Borrow(recordBuffers); errors.Is(err, io.EOF) {
		return errLaneLost
	}
	return err
}

func (b *batcher) Read(p []byte) (int, error) {
	if b.in == nil {
		return 0, errDrained
	}
	n := copy(p, b.in.Bytes[b.offset:])
	if b.offset += n; b.offset == len(b.in.Bytes) {
		b.in.Release()
		b.in = nil
	}
	return n, nil
}

func (b *batcher) gather() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.out = recordBuffers.Get()
	b.out.Bytes = b.out.Bytes[:0]
}

func (b *batcher) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.out == nil {
		return len(p), b.sendLocked(p)
	}
	b.out.Bytes = append(b.out.Bytes, p...)
	return len(p), nil
}

func (b *batcher) flush() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := b.sendLocked(b.out.Bytes)
	b.out.Release()
	b.out = nil
	return err
}

func (b *batcher) sendLocked(p []byte) error {
	if b.broken == nil {
		_, b.broken = b.Socket.Write(p)
	}
	return b.broken
}

// SetWriteDeadline ignores the five seconds that TLS gives a close_notify: the reader may be slower.
func (b *batcher) SetWriteDeadline(time.Time) error { return nil }
