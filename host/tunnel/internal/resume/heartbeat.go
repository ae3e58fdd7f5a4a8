package resume

import (
	"sync/atomic"
	"time"
)

// An agent sends one byte at each heartbeat, which needs no answer: that is all
// that a server needs to notice a dead link. The server pings at every second one,
// to be heard and to measure the round trip, and the answer replaces the agent's beat.
const (
	// A Wire is given up after silentBeats without a byte.
	silentBeats = 3
	// slowBeats applies instead to a lane, and to a session whose lanes show that the link is only slow.
	slowBeats = 10
)

var processStart = time.Now()

func now() time.Duration { return time.Since(processStart) }

type heartbeat struct {
	heardAt atomic.Int64 // by now
	waiting atomic.Bool  // the reader wants more than has arrived

	timer         *time.Timer
	checkedAt     time.Duration
	beats, silent int
	pingedAt      time.Duration // 0 if no ping is unanswered
}

func (c *Conn) startHeartbeatLocked(a *attachment) {
	a.checkedAt = now()
	a.heardAt.Store(int64(a.checkedAt))
	a.timer = time.AfterFunc(c.beatInterval(), func() { c.beat(a) })
}

func (c *Conn) beatInterval() time.Duration {
	if c.options.Role == ServerSession {
		// A little short, so that its ping arrives before the beat that the answer replaces.
		return c.options.Heartbeat - c.options.Heartbeat/30
	}
	return c.options.Heartbeat
}

// wait waits for the Wire, and notes when it was heard.
func (c *Conn) wait(a *attachment) error {
	a.waiting.Store(true)
	defer a.waiting.Store(false)
	if err := a.wire.Wait(); err != nil {
		return err
	}
	heard := int64(now())
	if a.heardAt.Store(heard); c.options.Role == Lane {
		c.options.Path.laneHeardAt.Store(heard)
	}
	return nil
}

// Silence is the time since the Wire last brought a byte, or 0 if there is none.
func (c *Conn) Silence() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == nil {
		return 0
	}
	return now() - time.Duration(c.current.heardAt.Load())
}

// beat counts beats rather than time, so that a process that was itself held up does not blame its peer.
func (c *Conn) beat(a *attachment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != a {
		return
	}
	role, at := c.options.Role, now()
	if a.silent++; time.Duration(a.heardAt.Load()) > a.checkedAt || role == Lane && !a.waiting.Load() {
		a.silent = 0
	}
	a.checkedAt, a.beats = at, a.beats+1
	limit := silentBeats
	if lane := time.Duration(c.options.Path.laneHeardAt.Load()); role == Lane || lane != 0 && at-lane < 2*c.options.Heartbeat {
		limit = slowBeats
	}
	if a.silent >= limit || c.err != nil {
		c.loseLocked(a, ErrSilent)
		return
	}
	a.timer.Reset(c.beatInterval())
	unreported := c.reported < c.received
	if unreported {
		c.reportLocked(a)
	}
	switch {
	case role == Lane:
		c.sendLocked(a, frameBeat)
	case a.silent > 0 || role == ServerSession && a.beats%2 == 0:
		c.pingLocked(a)
	case role == AgentSession && !unreported:
		c.sendLocked(a, frameBeat)
	}
}

func (c *Conn) pingLocked(a *attachment) {
	if a.pingedAt != 0 {
		c.sendLocked(a, frameBeat)
		return
	}
	a.pingedAt = now()
	c.sendLocked(a, framePing)
}

func (c *Conn) onPingLocked(a *attachment) {
	if c.options.Role == AgentSession {
		a.timer.Reset(c.beatInterval())
	}
	c.sendLocked(a, framePong)
}

func (c *Conn) onPongLocked(a *attachment) {
	if sent := a.pingedAt; sent != 0 {
		a.pingedAt = 0
		c.options.Owner.HeartbeatAnswered(now() - sent)
	}
}
