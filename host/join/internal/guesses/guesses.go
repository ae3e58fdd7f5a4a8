// Package guesses slows down the guessing of tokens.
package guesses

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/hostaddr"
)

// An address may try Burst wrong tokens at once, and then one a second.
const (
	Burst      = 20
	maxSources = 10000
	// MaxWait is how long an attempt queues for its turn, which is inside a client's time-out.
	MaxWait = 10 * time.Second
)

// A Limiter counts wrong tokens by address. Its zero value is ready.
type Limiter struct {
	mu      sync.Mutex
	sources map[netip.Prefix]*source
}

type source struct {
	wrong *rate.Limiter
	// turn admits one attempt at a time, or many at once would all pass before the first is counted.
	turn chan struct{}
}

// Begin waits until the address may try a token, in order of arrival, so that a right
// one gets its turn among the wrong. If it is allowed, call settle with the outcome.
func (g *Limiter) Begin(ctx context.Context, remote string) (settle func(wrong bool), allowed bool) {
	ctx, cancel := context.WithTimeout(ctx, MaxWait)
	defer cancel()
	s := g.source(remote)
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, false
	}
	if lacking := 1 - s.wrong.Tokens(); lacking > 0 && !background.Pause(ctx, time.Duration(lacking*float64(time.Second))) {
		<-s.turn
		return nil, false
	}
	return func(wrong bool) {
		if wrong {
			s.wrong.Reserve()
		}
		<-s.turn
	}, true
}

func (g *Limiter) source(remote string) *source {
	address, _ := netip.ParseAddrPort(remote)
	key := hostaddr.Source(address.Addr())
	g.mu.Lock()
	defer g.mu.Unlock()
	if s, ok := g.sources[key]; ok {
		return s
	}
	if g.sources == nil || len(g.sources) >= maxSources {
		g.sources = map[netip.Prefix]*source{}
	}
	g.sources[key] = &source{rate.NewLimiter(1, Burst), make(chan struct{}, 1)}
	return g.sources[key]
}
