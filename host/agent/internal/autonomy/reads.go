package autonomy

import (
	"maps"
	"sync"

	"github.com/postern-project/postern/host/agent/internal/apicache"
)

// reads tracks how the programs follow each list.
type reads struct {
	mu sync.Mutex
	// fresh holds the lists that a program last got from a server, so that a watch may go on from them.
	fresh   map[apicache.Key]bool
	watches map[apicache.Key]int
}

func (r *reads) setFresh(key apicache.Key, fresh bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if delete(r.fresh, key); fresh {
		r.fresh[key] = true
	}
}

func (r *reads) isFresh(key apicache.Key) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.fresh[key]
}

func (r *reads) anyFresh(resource string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for key := range r.fresh {
		if key.Resource == resource {
			return true
		}
	}
	return false
}

// expire has the programs list a resource again at their next watch, or with "" all of them.
func (r *reads) expire(resource string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.fresh, func(key apicache.Key, _ bool) bool { return resource == "" || key.Resource == resource })
}

func (r *reads) watch(key apicache.Key) (done func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watches[key]++
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.watches[key]--; r.watches[key] == 0 {
			delete(r.watches, key)
		}
	}
}

func (r *reads) isWatched(key apicache.Key) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.watches[key] > 0
}
