package sandbox

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	minInstances = 2
	maxInstances = 8
)

var errBusy = errors.New("all its instances stayed busy; it is too slow for this many connections")

// pool hands out a module's instances, and starts one only when the others are
// busy. A channel would do, but would pass instances and its own lock between
// cores on every call.
type pool struct {
	start   func() (*instance, error)
	slots   []slot
	recent  sync.Pool // the *slot that this core used last; only a hint
	waiting atomic.Int32
	freed   chan struct{}
	closed  atomic.Bool
}

type slot struct {
	mu       sync.Mutex
	instance *instance // nil until needed, and after a failure
	_        [112]byte // keeps slots out of each other's cache lines
}

func newPool(start func() (*instance, error)) *pool {
	size := min(max(runtime.GOMAXPROCS(0), minInstances), maxInstances)
	return &pool{start: start, slots: make([]slot, size), freed: make(chan struct{}, size)}
}

// acquire returns a locked slot with a running instance.
func (p *pool) acquire(maxWait time.Duration) (*slot, error) {
	s, _ := p.recent.Get().(*slot)
	if s == nil || !s.mu.TryLock() {
		if s = p.tryAny(); s == nil {
			s = p.await(maxWait)
		}
	}
	var err error
	switch {
	case s == nil:
		return nil, errBusy
	case p.closed.Load():
		err = ErrClosed
	case s.instance == nil:
		s.instance, err = p.start()
	}
	if err != nil {
		p.release(s)
		return nil, err
	}
	return s, nil
}

func (p *pool) tryAny() *slot {
	for i := range p.slots {
		if s := &p.slots[i]; s.mu.TryLock() {
			return s
		}
	}
	return nil
}

func (p *pool) await(maxWait time.Duration) *slot {
	p.waiting.Add(1)
	defer p.waiting.Add(-1)
	timer := time.NewTimer(maxWait)
	defer timer.Stop()
	for {
		if s := p.tryAny(); s != nil {
			return s
		}
		select {
		case <-p.freed:
		case <-timer.C:
			return p.tryAny()
		}
	}
}

func (p *pool) release(s *slot) {
	s.mu.Unlock()
	p.recent.Put(s)
	if p.waiting.Load() > 0 {
		select {
		case p.freed <- struct{}{}:
		default:
		}
	}
}

func (p *pool) close() {
	p.closed.Store(true)
	for i := range p.slots {
		s := &p.slots[i]
		s.mu.Lock()
		s.discard()
		p.release(s)
	}
}

// discard ends the slot's instance, whose state cannot be trusted after a failure.
func (s *slot) discard() {
	if s.instance != nil {
		s.instance.close()
		s.instance = nil
	}
}
