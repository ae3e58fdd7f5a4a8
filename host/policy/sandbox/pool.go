package sandbox

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	minInstances = 3
	maxInstances = 9
)

var errBusy = errors.New("all its instances stayed busy; it is too slow for this many connections")

// pool hands out a module's instances, and starts one only when the others are
// busy. One instance is kept for calls that are known to be quick, and one more
// is closed to those known to be slow, which so leave a core free as well.
//
// A quick call takes a free instance without the pool's lock. A channel would
// pass instances and its own lock between cores on every call.
type pool struct {
	start  func() (*instance, error)
	slots  []slot
	recent sync.Pool // the *slot that this core used last; only a hint
	costs  costs
	closed atomic.Bool

	queued  atomic.Int32 // len(queue)
	mu      sync.Mutex   // guards the rest
	queue   []*waiter    // oldest first
	slow    int          // running calls that are known to be slow
	unknown int          // running calls of unknown cost
}

type slot struct {
	mu       sync.Mutex
	instance *instance // nil until needed, and after a failure
	counter  *int      // the pool's count that includes the running call; nil for a quick one
	_        [104]byte // keeps slots out of each other's cache lines
}

type waiter struct {
	key     uint64
	granted chan *slot
}

func newPool(start func() (*instance, error)) *pool {
	return &pool{start: start, slots: make([]slot, min(max(runtime.GOMAXPROCS(0)+1, minInstances), maxInstances))}
}

// acquire returns a locked slot with a running instance.
func (p *pool) acquire(key uint64, maxWait time.Duration) (*slot, error) {
	var s *slot
	if p.costs.of(key) == costQuick {
		s = p.tryAny()
	}
	if s == nil {
		s = p.await(key, maxWait)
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
	if s, _ := p.recent.Get().(*slot); s != nil && s.mu.TryLock() {
		return s
	}
	for i := range p.slots {
		if s := &p.slots[i]; s.mu.TryLock() {
			return s
		}
	}
	return nil
}

func (p *pool) await(key uint64, maxWait time.Duration) *slot {
	w := &waiter{key, make(chan *slot, 1)}
	p.mu.Lock()
	p.queue = append(p.queue, w)
	p.queued.Add(1)
	p.grant()
	p.mu.Unlock()
	if len(w.granted) > 0 {
		return <-w.granted // and no timer is made
	}
	select {
	case s := <-w.granted:
		return s
	case <-time.After(maxWait):
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.queue, w); i >= 0 {
		p.dequeue(i)
		return nil
	}
	return <-w.granted
}

// grant gives free slots to the cheapest calls in the queue.
func (p *pool) grant() {
	for len(p.queue) > 0 {
		next, expected := p.cheapest()
		var counter *int
		switch {
		case expected == costQuick:
		case p.slow+p.unknown >= len(p.slots)-1, expected.slow() && p.slow >= len(p.slots)-2:
			return
		case expected.slow():
			counter = &p.slow
		default:
			counter = &p.unknown
		}
		s := p.tryAny()
		if s == nil {
			return
		}
		if s.counter = counter; counter != nil {
			*counter++
		}
		p.dequeue(next).granted <- s
	}
}

// cheapest takes the oldest among equals, but the newest of unknown cost: if
// those pile up they are slow, and a newcomer is more likely not to be.
func (p *pool) cheapest() (index int, lowest cost) {
	for i, w := range p.queue {
		if c := p.costs.of(w.key); i == 0 || c < lowest || c == lowest && c == costUnknown {
			index, lowest = i, c
		}
		if lowest == costQuick {
			break
		}
	}
	return index, lowest
}

func (p *pool) dequeue(i int) *waiter {
	w := p.queue[i]
	p.queue = slices.Delete(p.queue, i, i+1)
	p.queued.Add(-1)
	return w
}

func (p *pool) release(s *slot) {
	counter := s.counter
	s.counter = nil
	s.mu.Unlock()
	p.recent.Put(s)
	if counter == nil && p.queued.Load() == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if counter != nil {
		*counter--
	}
	p.grant()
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
