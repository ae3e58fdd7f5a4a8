package sandbox

import (
	"sync/atomic"
	"time"
)

// slowCall is hundreds of times an ordinary decision, and about a garbage collection in the module.
const slowCall = 5 * time.Millisecond

// cost is how long a call is expected to take. Lower costs are served first.
type cost uint16

const (
	costQuick cost = iota
	costUnknown
	// Higher values are a slow call's milliseconds.
)

func (c cost) slow() bool { return c > costUnknown }

// costs remembers the last call for each key, in a word that holds the key's
// upper bits and the cost. Keys that share a word displace each other.
type costs [1 << 14]atomic.Uint64

const costBits = 16

func (c *costs) of(key uint64) cost {
	if word := c[key%uint64(len(c))].Load(); word != 0 && word>>costBits == key>>costBits {
		return cost(word)
	}
	return costUnknown
}

func (c *costs) record(key uint64, took time.Duration) {
	now := costQuick
	if took >= slowCall {
		now = cost(min(took.Milliseconds(), 1<<costBits-1))
	}
	before := c.of(key)
	if before == costQuick && now.slow() {
		now = costUnknown // once may be chance
	}
	if now != before {
		c[key%uint64(len(c))].Store(key>>costBits<<costBits | uint64(now))
	}
}
