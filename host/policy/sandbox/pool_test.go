package sandbox

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

const (
	quickKey, slowKey = 1<<32 + 1, 2<<32 + 2
	forever           = time.Hour
)

func testPool() *pool {
	p := &pool{start: func() (*instance, error) { return &instance{}, nil }, slots: make([]slot, minInstances)}
	p.costs.record(quickKey, 0)
	p.costs.record(slowKey, 90*time.Millisecond)
	return p
}

func newKey(n uint64) uint64 { return n<<32 + 100 + n }

// flood starts 200 calls of 90 ms each, in synctest's time.
func flood(p *pool, key func(uint64) uint64) {
	for i := range uint64(200) {
		go func() {
			s, _ := p.acquire(key(i), forever)
			time.Sleep(90 * time.Millisecond)
			p.costs.record(key(i), 90*time.Millisecond)
			p.release(s)
		}()
	}
	synctest.Wait()
}

func TestSlowCallsHoldUpOnlyThemselves(t *testing.T) {
	for name, c := range map[string]struct {
		key      func(uint64) uint64
		newcomer time.Duration // the longest wait of a request never seen before
	}{
		"one request, known to be slow": {func(uint64) uint64 { return slowKey }, 0},
		"one request, not seen before":  {func(uint64) uint64 { return newKey(1) }, 90 * time.Millisecond},
		"all different":                 {func(i uint64) uint64 { return newKey(i + 1) }, 90 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := testPool()
				flood(p, c.key)
				for i := range uint64(20) {
					for key, maxWait := range map[uint64]time.Duration{quickKey: 0, newKey(1000 + i): c.newcomer} {
						s, err := p.acquire(key, maxWait+1)
						if err != nil {
							t.Errorf("round %d, key %x: %v", i, key, err)
							continue
						}
						p.release(s)
					}
					time.Sleep(40 * time.Millisecond)
				}
				time.Sleep(time.Minute)
				p.mu.Lock()
				defer p.mu.Unlock()
				if len(p.queue)+p.slow+p.unknown != 0 {
					t.Errorf("%d calls wait, and %d run", len(p.queue), p.slow+p.unknown)
				}
			})
		})
	}
}

func TestASlowCallGivesUpAfterItsWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := testPool()
		flood(p, func(uint64) uint64 { return slowKey })
		if _, err := p.acquire(slowKey, time.Second); !errors.Is(err, errBusy) {
			t.Errorf("got %v", err)
		}
		time.Sleep(time.Minute)
	})
}

func TestOneSlowCallDoesNotMarkAQuickRequest(t *testing.T) {
	c := &testPool().costs
	for i, step := range []struct {
		took time.Duration
		want cost
	}{{20 * time.Millisecond, costUnknown}, {20 * time.Millisecond, 20}, {0, costQuick}} {
		if c.record(quickKey, step.took); c.of(quickKey) != step.want {
			t.Errorf("step %d: got %d, want %d", i, c.of(quickKey), step.want)
		}
	}
}
