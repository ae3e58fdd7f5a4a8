package resume

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// At the start of each epoch every busy sender sends two probes, one at a time.
	// The first waits out the link's queue, so the second measures the empty link.
	epochLength = 15 * time.Second
	// An epoch ends early, but not before this, if a rate halves: the round trip may have grown.
	shortestEpoch = time.Second
	// The link is taken for empty once no sender has asked or been answered for idleAfter and two round trips.
	idleAfter = 500 * time.Millisecond
)

// Path is what a session and its lanes know of the link that they share.
type Path struct {
	laneHeardAt atomic.Int64

	mu        sync.Mutex
	empty     time.Duration // the round trip without a queue; 0 until it is measured
	epoch     int
	epochAt   time.Duration
	renewed   bool // empty was measured anew in this epoch
	busyUntil time.Duration
	last      time.Duration // the last round trip of data
}

func (p *Path) epochOf(at time.Duration) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if at-p.epochAt >= epochLength {
		p.beginEpochLocked(at)
	}
	return p.epoch
}

func (p *Path) beginEpochLocked(at time.Duration) {
	p.epoch, p.epochAt, p.renewed = p.epoch+1, at, false
}

// doubt has the empty link measured again soon, and reports whether it is not too soon for that.
func (p *Path) doubt(at time.Duration) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if at-p.epochAt < shortestEpoch+2*p.last {
		return false
	}
	p.beginEpochLocked(at)
	return true
}

// use notes that bulk is being sent. If the link was idle, it begins an epoch and returns true.
func (p *Path) use(at time.Duration) (wasIdle bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if wasIdle = at >= p.busyUntil; wasIdle {
		p.beginEpochLocked(at)
	}
	p.busyUntil = at + idleAfter + 2*p.last
	return wasIdle
}

// answered takes a round trip, and returns that of the empty link. Only an epoch's
// first probe may raise that: later ones can be behind a sender that has gone on.
func (p *Path) answered(at, roundTrip time.Duration, probe bool) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.empty == 0 || roundTrip < p.empty || probe && !p.renewed {
		p.empty = roundTrip
	}
	p.renewed = p.renewed || probe
	p.last, p.busyUntil = roundTrip, at+idleAfter+2*roundTrip
	return p.empty
}
