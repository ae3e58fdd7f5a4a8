package resume

import (
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/postern-project/postern/host/socket"
)

// ErrAborted is read in place of io.EOF if the peer's end was not clean.
var ErrAborted = errors.New("the far end gave it up")

// Read returns all that has arrived and fits. It waits while the Conn is down.
func (c *Conn) Read(p []byte) (n int, err error) {
	if len(p) == 0 {
		return 0, nil
	}
	err = c.receive(func(a *attachment) (done, drained bool) {
		n, drained = c.readSome(a, p)
		return n > 0, drained
	})
	return n, err
}

// Borrow is Read into a buffer from pool, which the caller releases. It holds none while it waits.
func (c *Conn) Borrow(pool *socket.Pool) (buf *socket.Buffer, err error) {
	err = c.receive(func(a *attachment) (done, drained bool) {
		borrowed := pool.Get()
		n, drained := c.readSome(a, borrowed.Bytes)
		if n == 0 {
			borrowed.Release()
			return false, drained
		}
		borrowed.Bytes, buf = borrowed.Bytes[:n], borrowed
		return true, drained
	})
	return buf, err
}

// receive repeats try until it is done.
func (c *Conn) receive(try func(*attachment) (done, drained bool)) error {
	c.readMu.Lock()
	defer c.readMu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.readErr != nil {
		return c.readErr
	}
	c.reading = true
	defer func() {
		c.reading = false
		c.discardLocked()
	}()
	for c.readErr == nil && c.err == nil {
		if c.stepLocked(try) {
			return nil
		}
	}
	if c.readErr != nil {
		return c.readErr
	}
	return c.err
}

func (c *Conn) stepLocked(try func(*attachment) (done, drained bool)) bool {
	a := c.current
	if a == nil || !a.synced {
		c.waitLocked()
		return false
	}
	c.mu.Unlock()
	done, drained := try(a)
	var err error
	if !done && drained {
		err = c.wait(a)
	}
	c.mu.Lock()
	if err != nil {
		c.loseLocked(a, err)
	}
	return done
}

// readSome returns only bytes that count: those from a Wire that was replaced meanwhile come again.
func (c *Conn) readSome(a *attachment, p []byte) (n int, drained bool) {
	n, f, err := a.read(p)
	if n == 0 && f.kind == 0 && err == nil {
		return 0, true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != a || c.err != nil {
		return 0, false
	}
	if c.gotEnd && (n > 0 || f.kind == frameEnd || f.kind == frameAbort) {
		c.loseLocked(a, fmt.Errorf("%w: data after its end", ErrProtocol))
		return 0, false
	}
	c.received += uint64(n)
	if err == nil {
		err = c.handleLocked(a, f)
	}
	if err != nil {
		c.loseLocked(a, err)
	}
	return n, false
}

func (c *Conn) handleLocked(a *attachment, f frame) error {
	switch f.kind {
	case frameSync:
		return fmt.Errorf("%w: a second count on one connection", ErrProtocol)
	case frameAck:
		return c.ackLocked(f.count)
	case frameAsk:
		c.reportLocked(a)
	case framePing:
		c.onPingLocked(a)
	case framePong:
		c.onPongLocked(a)
	case frameEnd, frameAbort:
		c.received, c.gotEnd = c.received+1, true
		if c.readErr == nil {
			if c.readErr = ErrAborted; f.kind == frameEnd {
				c.readErr = io.EOF
			}
		}
		c.reportLocked(a)
	case frameClose:
		c.closeLocked(ErrPeerClosed)
	}
	return nil
}

// reportLocked acknowledges all that was received. It releases mu meanwhile.
func (c *Conn) reportLocked(a *attachment) {
	c.reported = c.received
	if c.options.Role != Lane {
		c.sendLocked(a, frameAck)
		return
	}
	received := c.received
	c.mu.Unlock()
	defer c.mu.Lock()
	c.options.Owner.Acknowledge(received)
}

// Interrupt makes Read and Write fail from now on. What was written is still delivered.
func (c *Conn) Interrupt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readErr, c.writeErr = net.ErrClosed, net.ErrClosed
	if c.current != nil {
		c.current.wire.Wake()
	}
	c.wakeLocked()
	c.discardLocked()
}

// discardLocked reads on once the caller no longer does, to notice a lost Wire and to free a peer that still writes.
func (c *Conn) discardLocked() {
	if c.readErr == nil || c.err != nil || c.reading {
		return
	}
	c.reading = true
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for c.err == nil {
			c.stepLocked(func(a *attachment) (done, drained bool) {
				buf := blocks.Get()
				defer buf.Release()
				_, drained = c.readSome(a, buf.Bytes)
				return false, drained
			})
		}
	}()
}
