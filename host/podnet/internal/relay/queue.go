package relay

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/internal/wgkey"
)

const (
	// maxQueued bounds what waits for one connection, and maxQueuedInAll what waits
	// for all. Past the second, a queue is cut to minQueued, so that none is shut out.
	maxQueued      = 2 << 20
	maxQueuedInAll = 64 << 20
	minQueued      = 8 << 10
	// maxWait keeps a slow link from delivering packets that their sender has given up on.
	maxWait = 500 * time.Millisecond
	// quantum is what a flow may send in one turn.
	quantum = 8 << 10
)

// usage is shared by all queues of a process.
type usage struct {
	queued  atomic.Int64 // bytes
	dropped atomic.Int64 // frames
}

// A queue holds the frames for one connection. Each peer gets an equal share of
// its bytes (deficit round robin), and a full queue drops from the longest flow.
type queue struct {
	usage *usage
	// ready gets a value after each push.
	ready chan struct{}

	mu     sync.Mutex // guards the rest
	flows  map[flowKey]*flow
	turns  []*flow
	bytes  int
	closed bool
}

type flowKey struct {
	peer wgkey.ID
	kind Kind
}

// A flow is never empty.
type flow struct {
	key    flowKey
	frames []*Frame
	bytes  int
	credit int
}

func newQueue(u *usage) *queue {
	return &queue{usage: u, ready: make(chan struct{}, 1), flows: map[flowKey]*flow{}}
}

// push takes the frame over, and never blocks.
func (q *queue) push(frame *Frame, now time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		frame.Release()
		return
	}
	key := flowKey{frame.Peer(), frame.Kind()}
	f := q.flows[key]
	if f == nil {
		f = &flow{key: key, credit: quantum}
		q.flows[key], q.turns = f, append(q.turns, f)
	}
	frame.queued, f.frames = now, append(f.frames, frame)
	q.account(f, cap(frame.bytes))
	for q.bytes > maxQueued || q.bytes > max(minQueued, cap(frame.bytes)) && q.usage.queued.Load() > maxQueuedInAll {
		longest := slices.MaxFunc(q.turns, func(a, b *flow) int { return cmp.Compare(a.bytes, b.bytes) })
		// The new frame may be the one that goes, and is not looked at once it has.
		if q.drop(longest) == frame {
			break
		}
	}
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

// pop returns nil if nothing waits.
func (q *queue) pop(now time.Time) *Frame {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.turns) > 0 {
		switch f := q.turns[0]; {
		case now.Sub(f.frames[0].queued) > maxWait && len(f.frames) > 1:
			q.drop(f)
		case f.credit < len(f.frames[0].bytes):
			f.credit += quantum
			copy(q.turns, q.turns[1:])
			q.turns[len(q.turns)-1] = f
		default:
			f.credit -= len(f.frames[0].bytes)
			return q.shift(f)
		}
	}
	return nil
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.closed = true; len(q.turns) > 0; {
		q.shift(q.turns[0]).Release()
	}
}

func (q *queue) drop(f *flow) *Frame {
	frame := q.shift(f)
	frame.Release()
	q.usage.dropped.Add(1)
	return frame
}

func (q *queue) shift(f *flow) *Frame {
	frame := f.frames[0]
	f.frames[0], f.frames = nil, f.frames[1:]
	q.account(f, -cap(frame.bytes))
	if len(f.frames) == 0 {
		delete(q.flows, f.key)
		at := slices.Index(q.turns, f)
		q.turns = slices.Delete(q.turns, at, at+1)
	}
	return frame
}

func (q *queue) account(f *flow, bytes int) {
	f.bytes += bytes
	q.bytes += bytes
	q.usage.queued.Add(int64(bytes))
}
