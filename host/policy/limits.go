package policy

import (
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/sdk"
)

// maxLimits bounds the keys that one module has counted at a time.
const maxLimits = 10_000

// limits counts the rates that one module's answers name. An instance cannot:
// it sees only some of the requests, and may be discarded at any time.
type limits struct {
	mu      sync.Mutex
	buckets map[sdk.Limit]*rate.Limiter
	swept   time.Time
	latest  time.Time
}

// apply returns the answer, or a denial if its limit is used up.
func (l *limits) apply(answer sandbox.Answer, now time.Time) sandbox.Answer {
	limit := answer.Limit
	if limit == (sdk.Limit{}) {
		return answer
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	// Answers arrive out of order, and a bucket whose time went back would refill twice.
	if now.Before(l.latest) {
		now = l.latest
	}
	l.latest = now
	switch bucket := l.bucket(limit, now); {
	case bucket == nil:
		return sandbox.Answer{Decision: sdk.Deny(fmt.Sprintf("its rate limits count %d keys already", maxLimits))}
	case !bucket.AllowN(now, 1):
		return sandbox.Answer{Decision: sdk.Deny("over the rate limit of " + limit.String())}
	}
	return answer
}

// bucket returns nil if there is no room. Forgetting a key that is in use would lift its limit.
func (l *limits) bucket(limit sdk.Limit, now time.Time) *rate.Limiter {
	if bucket := l.buckets[limit]; bucket != nil {
		return bucket
	}
	if len(l.buckets) >= maxLimits && now.Sub(l.swept) >= time.Second {
		l.swept = now
		maps.DeleteFunc(l.buckets, func(_ sdk.Limit, b *rate.Limiter) bool { return b.TokensAt(now) >= float64(b.Burst()) })
	}
	if len(l.buckets) >= maxLimits {
		return nil
	}
	if l.buckets == nil {
		l.buckets = map[sdk.Limit]*rate.Limiter{}
	}
	l.buckets[limit] = rate.NewLimiter(rate.Limit(float64(limit.Count)/limit.Per.Seconds()), int(limit.Count))
	return l.buckets[limit]
}
