package sandbox

import "time"

const (
	// fuelSlice is how much code runs between two readings of the clock: at most
	// about a millisecond's worth.
	fuelSlice = 1 << 20
	// maxStack bounds the meter's estimate of the call stack.
	maxStack = 8 << 20

	// A longer gap between two readings means that the server itself was held up,
	// by a CPU quota or a busy host, and a sound module must not fail for that.
	longestGap = 10 * time.Millisecond
	// stallAllowance bounds how much of such time is not counted.
	stallAllowance = time.Second
)

// budget is the running time of one call. Its clock starts at the first reading,
// which most calls never reach.
type budget struct {
	limit       time.Duration
	spent       time.Duration
	first, last time.Time
}

func (b *budget) exhausted(now time.Time) bool {
	if b.first.IsZero() {
		b.first, b.last = now, now
	}
	b.spent += min(now.Sub(b.last), longestGap)
	b.last = now
	return b.spent > b.limit || now.Sub(b.first) > b.limit+stallAllowance
}
