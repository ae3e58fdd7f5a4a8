package resume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/postern-project/postern/host/socket"
)

const (
	// maxFrame is the most data in one write to a Wire.
	maxFrame = 256 << 10
	// sessionLimit is above a session's window, so only a peer that acknowledges nothing reaches it.
	sessionLimit = 8 << 20
	// flushDelay is how long what is written to a session outside Promptly may wait for a packet to share.
	flushDelay = 20 * time.Millisecond
	// Unwanted, given to Acknowledged, says that the peer reads no more.
	Unwanted = math.MaxUint64
)

var errUnwanted = errors.New("the far end closed it")

// Write keeps a copy of p until the peer has it. On a lane it waits for room,
// and may take only a part. On a session the caller asks Room first, for all that
// can wait, and uses Promptly for all that the peer waits for.
func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, err := c.admitLocked(len(p))
	if err == nil {
		c.queue.add(p[:n])
		c.queuedLocked()
	}
	return n, err
}

// Adopt is Write without the copy, for all of buf. If it reports true, the Conn
// releases buf. Otherwise it has done nothing, and leaves any error to Write.
func (c *Conn) Adopt(buf *socket.Buffer) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n, err := c.admitLocked(len(buf.Bytes)); err != nil || n < len(buf.Bytes) || !c.queue.adopt(buf) {
		return false
	}
	c.queuedLocked()
	return true
}

// admitLocked returns how many of n bytes may be queued. On a lane it waits for room, and releases mu meanwhile.
func (c *Conn) admitLocked(n int) (int, error) {
	for {
		switch {
		case c.writeErr != nil:
			return 0, c.writeErr
		case c.err != nil:
			return 0, c.err
		case c.options.Role != Lane && c.queue.len() > sessionLimit:
			c.closeLocked(ErrNotReading)
			continue
		case c.options.Role == Lane:
			if changed := c.fullLocked(0); changed != nil {
				c.mu.Unlock()
				<-changed
				c.mu.Lock()
				continue
			}
			return min(n, c.window.chunk(), laneWindow-int(c.queue.end-c.acked)), nil
		}
		return n, nil
	}
}

// queuedLocked sends on what was just queued. On a lane it releases mu meanwhile.
func (c *Conn) queuedLocked() {
	if c.options.Role != Lane {
		c.flushSoonLocked()
	} else if c.beginFlushLocked() {
		// The caller's processor has these bytes in its cache.
		c.writeAllLocked()
	}
}

// Promptly calls write, and then sends all that has been written to the session.
func (c *Conn) Promptly(write func()) {
	c.prompt.Add(1)
	write()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.prompt.Add(-1)
	c.flushLocked()
}

func (c *Conn) flushSoonLocked() {
	if c.flushTimer != nil || c.prompt.Load() > 0 {
		return
	}
	c.flushTimer = time.AfterFunc(flushDelay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.flushTimer = nil
		c.flushLocked()
	})
}

// Room returns how much to write at once, or else a channel that says when to
// ask again. An urgent writer, with little to say, may go ahead of those who wait.
func (c *Conn) Room(urgent bool) (n int, changed <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	reserve := 0
	if urgent {
		reserve = urgentReserve
	}
	if c.err == nil {
		changed = c.fullLocked(reserve)
	}
	return c.window.chunk(), changed
}

// fullLocked returns nil if there is room.
func (c *Conn) fullLocked(reserve int) <-chan struct{} {
	a := c.current
	full := c.window.full(c.acked, c.queue.end, reserve, now()) || c.queue.overBudget()
	// Reading far ahead of a Wire that is busy would only spoil the processor's caches.
	if !full && (a == nil || !a.synced || !a.blocked && c.queue.end < a.sent+maxFrame) {
		return nil
	}
	changed := c.changedLocked()
	if c.window.waited = true; full && a != nil && c.window.mustAsk(c.queue.end) {
		c.sendLocked(a, frameAsk)
	}
	return changed
}

// CloseWrite puts the end after what was written. Unless clean, the peer reads ErrAborted there. Only the first call counts.
func (c *Conn) CloseWrite(clean bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.end == 0 {
		if c.end = frameAbort; clean {
			c.end = frameEnd
		}
		c.writeErr = net.ErrClosed
		c.wakeLocked()
		c.flushLocked()
	}
	return c.err
}

// AwaitDelivery returns once the peer has read up to the end, or reads no more, or the Conn has ended.
func (c *Conn) AwaitDelivery() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.acked <= c.queue.end && !c.unwanted && c.err == nil {
		c.waitLocked()
	}
}

// Acknowledged takes what the peer's Owner was given, or Unwanted.
func (c *Conn) Acknowledged(count uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if count == Unwanted {
		c.unwanted, c.writeErr = true, errUnwanted
		c.trimLocked()
		c.wakeLocked()
	} else if err := c.ackLocked(count); err != nil {
		c.closeLocked(err)
	}
}

func (c *Conn) ackLocked(count uint64) error {
	a := c.current
	if count > c.sent || a != nil && a.synced && count > a.sent {
		return fmt.Errorf("%w: it acknowledges bytes that were not sent", ErrProtocol)
	}
	if count > c.acked {
		c.acked = count
		c.trimLocked()
		c.wakeLocked()
	}
	if a != nil {
		c.window.acknowledged(count, a.wire, now())
	}
	return nil
}

// trimLocked frees what will not be sent again.
func (c *Conn) trimLocked() {
	keep := c.acked
	if c.unwanted || c.err != nil && c.current == nil {
		keep = c.queue.end
	}
	if c.flushing {
		keep = min(keep, c.inUse)
	}
	c.queue.dropBefore(keep)
}

func (c *Conn) sendLocked(a *attachment, kind frameKind) {
	a.due.add(kind)
	c.flushLocked()
}

// flushLocked sees to it that all that is due gets written. On a session it releases mu meanwhile.
func (c *Conn) flushLocked() {
	switch {
	case !c.beginFlushLocked():
	case c.options.Role != Lane:
		c.writeAllLocked()
	default:
		go func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.writeAllLocked()
		}()
	}
}

// beginFlushLocked reports whether the caller is now the one who must call writeAllLocked.
func (c *Conn) beginFlushLocked() bool {
	if c.flushing || c.current == nil {
		return false
	}
	c.flushing, c.inUse = true, c.queue.start
	return true
}

// writeAllLocked releases mu meanwhile. It leaves any wait for the network to another goroutine.
func (c *Conn) writeAllLocked() {
	for a := c.current; a != nil; a = c.current {
		c.inUse = a.sent
		pieces, last := c.nextFramesLocked(a)
		if len(pieces) == 0 {
			break
		}
		c.mu.Unlock()
		all, err := a.wire.Write(pieces)
		clear(pieces)
		c.mu.Lock()
		if a.blocked = err == nil && !all; a.blocked {
			go c.finishWrite(a, last)
			return
		}
		c.wroteLocked(a, last, err)
	}
	c.flushing = false
	c.trimLocked()
}

func (c *Conn) finishWrite(a *attachment, last bool) {
	err := a.wire.Flush()
	c.mu.Lock()
	defer c.mu.Unlock()
	a.blocked = false
	c.wakeLocked()
	c.wroteLocked(a, last, err)
	c.writeAllLocked()
}

func (c *Conn) wroteLocked(a *attachment, last bool, err error) {
	if err != nil {
		c.loseLocked(a, err)
	} else if last && c.current == a {
		a.timer.Stop()
		a.wire.Close()
		c.current = nil
	}
}

// nextFramesLocked returns one write's worth, and whether that ends with frameClose.
func (c *Conn) nextFramesLocked(a *attachment) (pieces [][]byte, last bool) {
	control, pieces := a.control[:0], a.pieces[:0]
	if a.due.take(frameSync) {
		a.started = true
		control = binary.BigEndian.AppendUint64(append(control, byte(frameSync)), c.received)
	}
	if !a.started {
		return nil, false
	}
	if a.due.take(frameAck) {
		control = binary.BigEndian.AppendUint64(append(control, byte(frameAck)), c.received)
	}
	for kind := frameBeat; kind <= framePong; kind++ {
		if a.due.take(kind) {
			control = append(control, byte(kind))
		}
	}
	sending, before := a.synced && !c.unwanted, 0
	if sending && a.sent < c.queue.end {
		to := a.sent + uint64(c.window.frame(int(c.queue.end-a.sent), now()))
		if c.queue.end-a.sent >= maxFrame {
			c.wakeLocked()
		}
		control = binary.BigEndian.AppendUint32(append(control, byte(frameData)), uint32(to-a.sent))
		pieces, before = c.queue.appendTo(append(pieces, control), a.sent, to), len(control)
		a.sent = to
	}
	complete := !sending || a.sent >= c.queue.end
	if sending && (complete && a.due.take(frameAsk) || c.window.askDue(a.sent)) {
		c.window.asking(c.acked, a.sent, now())
		control = append(control, byte(frameAsk))
	}
	if sending && c.end != 0 && a.sent == c.queue.end {
		control, a.sent = append(control, byte(c.end)), a.sent+1
	}
	if last = complete && a.due.take(frameClose); last {
		control = append(control, byte(frameClose))
	}
	if len(control) > before {
		pieces = append(pieces, control[before:])
	}
	c.sent, a.control, a.pieces = max(c.sent, a.sent), control, pieces
	return pieces, last
}
