package sandbox

import (
	"testing"
	"time"
)

func TestBudgetCountsRunningTimeAndForgivesAStall(t *testing.T) {
	for name, c := range map[string]struct {
		gap   time.Duration
		looks int // that pass, after the one that starts the clock
	}{
		"running":         {time.Millisecond, 100},
		"throttled":       {90 * time.Millisecond, 10},
		"stalled":         {time.Second, 1},
		"stalled too far": {2 * time.Second, 0},
	} {
		b, now, looks := budget{limit: 100 * time.Millisecond}, time.Now(), -1
		for ; !b.exhausted(now); now = now.Add(c.gap) {
			looks++
		}
		if looks != c.looks {
			t.Errorf("%s: %d looks passed, want %d", name, looks, c.looks)
		}
	}
}
