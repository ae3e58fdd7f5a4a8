package tunnel

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/postern-project/postern/host/socket"
	"github.com/postern-project/postern/host/supervisor"
)

const (
	// laneBatch is how much is encrypted for one write to the network, or decrypted from one read.
	laneBatch = 256 << 10
	// recordOverhead is more than TLS adds to a batch.
	recordOverhead = laneBatch / 256

	// On a long link the kernel's send buffer limits a lane, and the kernel wakes a writer only once a third of
	// it is free. So there a writer tries again each refillEvery, refillTries times, before it waits for that.
	longLink    = 5 * time.Millisecond
	refillEvery = 2 * time.Millisecond
	refillTries = 8
)

var (
	plainBuffers  = socket.NewPool(laneBatch)
	recordBuffers = socket.NewPool(laneBatch + recordOverhead)

	errLaneLost = errors.New("its own connection ended early")
	// errDrained tells crypto/tls that no more has arrived. It takes a time-out as no reason to give up.
	errDrained = os.ErrDeadlineExceeded
)

// wire is a TLS connection past its HTTP exchange, as a resume.Wire.
type wire struct {
	tls     *tls.Conn
	batch   *batcher
	long    bool   // the round trip is at least longLink
	retries uint32 // the kernel's count at the last call of Lossy
}

// newWire takes over c, which nobody has read past the HTTP exchange. It closes c if it fails.
func newWire(c net.Conn) (*wire, error) {
	w := &wire{}
	err := supervisor.Underlay(c, func(network net.Conn) net.Conn {
		w.batch = &batcher{Socket: socket.New(network)}
		return w.batch
	})
	if err == nil {
		w.tls, err = c.(*tls.Conn), w.batch.SetDeadline(time.Time{})
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return w, nil
}

func newLaneWire(c net.Conn) (*wire, error) {
	w, err := newWire(c)
	if err == nil {
		w.batch.TuneForBulk()
		w.long = w.batch.Link().ShortestRoundTrip >= longLink
	}
	return w, err
}

// newSessionWire returns a wire whose Write never waits.
func newSessionWire(c net.Conn) (*wire, error) {
	w, err := newWire(c)
	if err == nil {
		w.batch.outbox = &outbox{Socket: w.batch.Socket}
	}
	return w, err
}

func (w *wire) Read(p []byte) (int, error) {
	n, err := w.tls.Read(p)
	switch {
	case err == nil || errors.Is(err, errDrained):
		return n, nil
	case errors.Is(err, io.EOF):
		return n, errPeerClosed
	}
	return n, err
}

func (w *wire) Wait() error {
	switch err := w.batch.fill(); {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return w.batch.SetReadDeadline(time.Time{})
	case errors.Is(err, errLaneLost):
		return errPeerClosed
	default:
		return err
	}
}

func (w *wire) Wake() { _ = w.batch.SetReadDeadline(longAgo) }

// Write joins small pieces, since each TLS record costs 22 bytes.
func (w *wire) Write(pieces [][]byte) (all bool, err error) {
	const small = 2 << 10
	buf := frameBuffers.Get()
	defer buf.Release()
	joined := buf.Bytes[:0]
	w.batch.gather()
	for i, piece := range pieces {
		if len(piece) <= small {
			joined, piece = append(joined, piece...), nil
		}
		if err == nil && len(joined) > 0 && (piece != nil || i == len(pieces)-1) {
			_, err = w.tls.Write(joined)
			joined = joined[:0]
		}
		if err == nil && piece != nil {
			_, err = w.tls.Write(piece)
		}
	}
	if err == nil && w.batch.outbox == nil && !w.batch.trySend() {
		return false, nil
	}
	return true, errors.Join(err, w.batch.flush())
}

func (w *wire) Flush() error {
	if w.long {
		w.batch.refill()
	}
	return w.batch.flush()
}

func (w *wire) Lossy() bool {
	link, before := w.batch.Link(), w.retries
	w.retries = link.Retransmissions
	// BBR's own queue doubles the round trip.
	return w.retries != before && link.RoundTrip < 2*link.ShortestRoundTrip+20*time.Millisecond
}

// Close and Reset leave the caller at once, since closing a proxy's TLS connection can wait.
func (w *wire) Close() { go w.batch.Close() }
func (w *wire) Reset() { go w.batch.Reset() }

// batcher lies under a wire's TLS, which on its own makes a system call for each 16 KiB record.
type batcher struct {
	socket.Socket
	outbox *outbox // on the socket; nil for a lane

	in     *socket.Buffer // arrived, and read up to offset; only the reader uses it
	offset int

	mu     sync.Mutex     // TLS also writes while it reads, to answer a key update
	out    *socket.Buffer // nil unless gathering
	sent   int            // of out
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

// trySend reports whether the kernel has taken all that was gathered. flush must follow in either case.
func (b *batcher) trySend() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.broken == nil {
		b.sent = b.TryWrite(b.out.Bytes)
	}
	return b.sent == len(b.out.Bytes)
}

// refill goes on where trySend stopped. It leaves any error to flush.
func (b *batcher) refill() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for try := 0; try < refillTries && b.broken == nil && b.sent < len(b.out.Bytes); try++ {
		_ = b.Socket.SetWriteDeadline(time.Now().Add(refillEvery))
		n, err := b.Socket.Write(b.out.Bytes[b.sent:])
		if b.sent += n; !errors.Is(err, os.ErrDeadlineExceeded) {
			b.broken = err
		}
	}
	_ = b.Socket.SetWriteDeadline(time.Time{})
}

func (b *batcher) flush() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := b.sendLocked(b.out.Bytes[b.sent:])
	b.out.Release()
	b.out, b.sent = nil, 0
	return err
}

func (b *batcher) sendLocked(p []byte) error {
	switch {
	case b.broken != nil || len(p) == 0:
	case b.outbox != nil:
		_, b.broken = b.outbox.Write(p)
	default:
		_, b.broken = b.Socket.Write(p)
	}
	return b.broken
}

// SetWriteDeadline ignores the five seconds that TLS gives a close_notify: the reader may be slower.
func (b *batcher) SetWriteDeadline(time.Time) error { return nil }
