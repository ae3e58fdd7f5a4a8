package policy

import (
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/sdk"
)

// maxBacklog is how far a module in monitor mode may fall behind before it misses requests.
const maxBacklog = 4096

// backlog is the requests that a module in monitor mode has yet to see. No
// connection waits for it, and it uses one core at most.
type backlog struct {
	mu      sync.Mutex
	waiting []monitored // the first is being asked; if there is one, a goroutine runs
}

type monitored struct {
	entry   *entry
	request sdk.Request
}

func (e *entry) monitor(log *slog.Logger, r *sdk.Request) {
	b := &e.counters.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.waiting) >= maxBacklog {
		e.counters.skipped.Add(1)
		return
	}
	if b.waiting = append(b.waiting, monitored{e, *r}); len(b.waiting) == 1 {
		go b.work(log, b.waiting[0])
	}
}

func (b *backlog) work(log *slog.Logger, next monitored) {
	var q question
	for more := true; more; next, more = b.advance() {
		e, start := next.entry, time.Now()
		q.encode(&next.request, next.request.Mode)
		answer, err := e.ask(q.call, chainTimeout)
		if errors.Is(err, sandbox.ErrClosed) {
			e.counters.skipped.Add(1)
			continue
		}
		answer = e.counters.limits.apply(answer, next.request.Time)
		e.counters.record(log, &next.request, Step{Module: e.name, Decision: answer.Decision, Monitor: true, Err: err, Took: time.Since(start)})
	}
}

func (b *backlog) advance() (next monitored, more bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.waiting = b.waiting[1:]; len(b.waiting) == 0 {
		b.waiting = nil
		return next, false
	}
	return b.waiting[0], true
}
