package policy

import (
	"container/list"
	"sync"
	"time"
)

// The bounds of the record of recent requests.
const (
	maxRecent      = 20_000
	maxRecentBytes = 16 << 20
)

// recent is the distinct requests that the chain was last asked, as the ABI encodes them.
type recent struct {
	mu      sync.Mutex
	byKey   map[uint64]*list.Element
	order   list.List // of *seen, the latest first
	bytes   int
	dropped uint64
}

type seen struct {
	key   uint64
	facts string // the request without its time
	count uint64
	last  time.Time
}

func (r *recent) add(key uint64, facts []byte, at time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	element := r.byKey[key]
	if element == nil {
		element = r.order.PushFront(&seen{key: key, facts: string(facts)})
		r.byKey[key] = element
		r.bytes += len(facts)
	}
	r.order.MoveToFront(element)
	s := element.Value.(*seen)
	s.count, s.last = s.count+1, at
	for r.order.Len() > maxRecent || r.bytes > maxRecentBytes {
		oldest := r.order.Remove(r.order.Back()).(*seen)
		delete(r.byKey, oldest.key)
		r.bytes -= len(oldest.facts)
		r.dropped++
	}
}

func (r *recent) list() (all []seen, dropped uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for element := r.order.Front(); element != nil; element = element.Next() {
		all = append(all, *element.Value.(*seen))
	}
	return all, r.dropped
}
