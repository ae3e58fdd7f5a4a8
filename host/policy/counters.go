package policy

import (
	"log/slog"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/sdk"
)

const (
	reportsPerSecond = 10
	reportBurst      = 100
)

// counters count one module's answers, and log those that no connection shows.
type counters struct {
	answers     [sdk.ActionRelay + 1]atomic.Uint64
	busy        atomic.Int64 // nanoseconds
	failures    atomic.Uint64
	lastFailure atomic.Pointer[Failure]
	skipped     atomic.Uint64 // requests that it missed in monitor mode
	reports     *rate.Limiter
	limits      limits
	backlog     backlog
}

// Failure is a call that a module did not answer.
type Failure struct {
	Time  time.Time `json:"time"`
	Cause string    `json:"cause"`
}

func newCounters() *counters {
	return &counters{reports: rate.NewLimiter(reportsPerSecond, reportBurst)}
}

func (c *counters) record(log *slog.Logger, r *sdk.Request, step Step) {
	c.busy.Add(int64(step.Took))
	if step.Err != nil {
		c.failures.Add(1)
		c.lastFailure.Store(&Failure{time.Now(), step.Err.Error()})
		if c.reports.Allow() {
			log.Warn("Policy failed", "policy", step.Module, "target", target(r), "error", step.Err)
		}
		return
	}
	c.answers[step.Decision.Action].Add(1)
	if step.Monitor && step.Decision.Action != sdk.ActionPass && c.reports.Allow() {
		log.Info("Policy in monitor mode would have decided", "policy", step.Module, "target", target(r), "decision", step.Decision.String())
	}
}

func target(r *sdk.Request) string {
	host := plaintext.Line(r.Host, 255)
	if r.IP.IsValid() {
		host = r.IP.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(r.Port)))
}
