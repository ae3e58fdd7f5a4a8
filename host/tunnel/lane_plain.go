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
)

// plainLane is the lane of a peer that cannot resume. It carries the bytes as they
// are, and TLS's close_notify is the half-close.
type plainLane struct {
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

func newPlainLane(w *wire) *plainLane { return &plainLane{tls: w.tls, batch: w.batch} }

// write sends one batch at most.
func (l *plainLane) write(p []byte) (int, error) {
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

func (l *plainLane) closeWrite() error {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	return l.tls.CloseWrite()
}

func (l *plainLane) read(p []byte) (int, error) {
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
func (l *plainLane) next() (*socket.Buffer, error) {
	l.readMu.Lock()
	defer l.readMu.Unlock()
	if plain := l.plain; plain != nil {
		plain.Bytes, l.plain = plain.Bytes[:copy(plain.Bytes, plain.Bytes[l.offset:])], nil
		return plain, nil
	}
	return l.nextLocked()
}

// nextLocked decrypts all the records that have arrived, waiting only if there are none.
func (l *plainLane) nextLocked() (*socket.Buffer, error) {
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

func (l *plainLane) stopWriting() { _ = l.batch.Socket.SetWriteDeadline(longAgo) }

func (l *plainLane) interrupt() {
	l.interrupted.Store(true)
	_ = l.batch.SetDeadline(longAgo)
}

// flushOut lets what was written to an interrupted lane arrive. Closing a socket
// on unread data would reset it and drop that, so if the peer may still be
// sending, this reads on until it has stopped.
func (l *plainLane) flushOut(halfClose, peerSends bool, linger time.Duration) {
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

func (l *plainLane) close() { _ = l.batch.Close() }
