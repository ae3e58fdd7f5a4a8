package mesh

import (
	"sync/atomic"
	"time"
)

const (
	// windowSize is how many packets may be inside wireguard-go, each way. Each takes a buffer of 64 KiB, from a pool with no limit.
	windowSize = 192
	// A full window that has not moved after stallChecks, stallCheck apart, holds only packets that wireguard-go has dropped.
	stallCheck  = 4 * time.Millisecond
	stallChecks = 4
)

// A window counts the packets between entering wireguard-go and leaving it. When it
// is full the backlog waits in the kernel, which holds packets at their real size.
type window struct {
	inside atomic.Int64
	moved  chan struct{}
}

func newWindow() *window { return &window{moved: make(chan struct{}, 1)} }

func (w *window) enter(packets int) { w.inside.Add(int64(packets)) }

func (w *window) leave(packets int) {
	if w.inside.Add(int64(-packets)) < 0 {
		w.inside.Store(0)
	}
	select {
	case w.moved <- struct{}{}:
	default:
	}
}

// wait returns once there is room.
func (w *window) wait() {
	for checks := 0; w.inside.Load() >= windowSize; {
		select {
		case <-w.moved:
			checks = 0
		case <-time.After(stallCheck):
			if checks++; checks == stallChecks {
				w.inside.Store(0)
			}
		}
	}
}

// settle forgets the dropped packets, if nothing has left since the last call.
func (w *window) settle() {
	select {
	case <-w.moved:
	default:
		if w.inside.Load() < windowSize {
			w.inside.Store(0)
		}
	}
}
