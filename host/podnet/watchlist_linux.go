package podnet

import (
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// A peer that is new, or has just missed an echo, is asked at the next watchEvery, with at most watchAtOnce others.
	watchEvery  = 3 * time.Second
	watchAtOnce = 16
	// maxMisses is how many echoes in a row make a peer unreachable. It is asked maxRetries more times, ever less often.
	maxMisses  = 3
	maxRetries = 6
	// Apart from those, one peer is asked each turnEvery, so that an idle node's traffic does not grow with the cluster.
	turnEvery = time.Minute
)

// A watchList decides which peers to ask whether they can be reached, and keeps the answers.
type watchList struct {
	mu       sync.Mutex
	peers    map[string]watched
	lastTurn time.Time
}

type watched struct {
	asked  time.Time // zero if never
	misses int       // in a row
}

func (w watched) urgent(now time.Time) bool {
	retrying := w.misses > 0 && w.misses < maxMisses+maxRetries
	return w.asked.IsZero() || retrying && (w.misses < maxMisses || now.Sub(w.asked) >= watchEvery<<(w.misses-maxMisses))
}

// next forgets the peers that are not in names, and returns those to ask now.
func (l *watchList) next(names []string, now time.Time) (due []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	former := l.peers
	l.peers = make(map[string]watched, len(names))
	for _, name := range names {
		if l.peers[name] = former[name]; former[name].urgent(now) && len(due) < watchAtOnce {
			due = append(due, name)
		}
	}
	if len(due) == 0 && len(names) > 0 && now.Sub(l.lastTurn) >= turnEvery {
		l.lastTurn = now
		due = append(due, slices.MinFunc(names, func(a, b string) int { return l.peers[a].asked.Compare(l.peers[b].asked) }))
	}
	return due
}

func (l *watchList) note(name string, answered bool, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if w, listed := l.peers[name]; listed {
		if w.asked, w.misses = now, w.misses+1; answered {
			w.misses = 0
		}
		l.peers[name] = w
	}
}

func (l *watchList) unreachable() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(l.peers)), func(name string) bool { return l.peers[name].misses < maxMisses })
}
