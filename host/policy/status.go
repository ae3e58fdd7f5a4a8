package policy

import (
	"context"
	"fmt"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/sdk"
)

// StatusPath is the admin route that returns [Chain.Status].
const StatusPath = "/v1/policies"

// recentFailure is how long a failed call keeps a module unhealthy.
const recentFailure = time.Minute

// Status describes one module of a running chain.
type Status struct {
	Name      string            `json:"name"`
	State     State             `json:"state"`
	Problem   string            `json:"problem,omitempty"`
	Mode      config.PolicyMode `json:"mode"`
	OnFailure config.OnFailure  `json:"onFailure"`
	SHA256    string            `json:"sha256,omitempty"` // of what runs
	Loaded    time.Time         `json:"loaded,omitzero"`
	// Answers counts by action. In monitor mode, they are what it would have done.
	Answers     map[string]uint64 `json:"answers"`
	Failures    uint64            `json:"failures"`
	LastFailure *Failure          `json:"lastFailure,omitempty"`
	BusySeconds float64           `json:"busySeconds"`
	// Skipped counts the requests that it was too slow to see in monitor mode.
	Skipped  uint64          `json:"skipped"`
	Existing config.Existing `json:"existing,omitempty"`
	// Origin, From and Version describe what runs. From is a file's name or a reference, and Version that of an installed module.
	Origin  Origin `json:"origin,omitempty"`
	From    string `json:"from,omitempty"`
	Version int    `json:"version,omitempty"`
	// Differences say how other servers differ. Only the admin route fills them in.
	Differences []string `json:"differences,omitempty"`
}

// Calls returns how often the module has been asked.
func (s Status) Calls() uint64 {
	calls := s.Failures
	for _, n := range s.Answers {
		calls += n
	}
	return calls
}

// Status describes each module, in the order of the chain. It is empty before the first load.
func (c *Chain) Status() []Status {
	statuses := []Status{}
	if s := c.current.Load(); s != nil {
		for _, e := range s.entries {
			statuses = append(statuses, e.status())
		}
	}
	return statuses
}

func (e *entry) status() Status {
	s := Status{
		Name: e.name, State: e.state, Mode: e.options.Mode, OnFailure: e.options.OnFailure,
		Answers: map[string]uint64{}, Failures: e.counters.failures.Load(), LastFailure: e.counters.lastFailure.Load(),
		BusySeconds: time.Duration(e.counters.busy.Load()).Seconds(), Skipped: e.counters.skipped.Load(), Existing: e.options.Existing,
	}
	if e.module != nil {
		s.SHA256, s.Loaded = e.running.sum, e.since
		s.Origin, s.From, s.Version = e.running.origin, e.running.From, e.running.version
	}
	if e.problem != nil {
		s.Problem = e.problem.Error()
	}
	for action := range e.counters.answers {
		s.Answers[sdk.Action(action).String()] = e.counters.answers[action].Load()
	}
	return s
}

// health gates readiness only on the first load. A faulty module does not, as
// a load balancer would then take away the API that is needed to fix it.
func (c *Chain) health(context.Context) []health.Item {
	s := c.current.Load()
	if s == nil {
		return []health.Item{{Name: "chain", Detail: "being loaded", Gates: true}}
	}
	var items []health.Item
	if s.directory != nil && s.find(directoryEntry) == nil {
		items = append(items, health.Item{Name: directoryEntry, Detail: s.directory.Error()})
	}
	for _, e := range s.entries {
		item := health.Item{Name: e.name}
		switch last := e.counters.lastFailure.Load(); {
		case e.problem != nil:
			item.Detail = fmt.Sprintf("%s: %s", e.state, e.problem)
		case last != nil && last.Time.After(e.since) && time.Since(last.Time) < recentFailure:
			item.Detail = "a recent call failed: " + last.Cause
		default:
			item.Healthy, item.Detail = true, string(e.options.Mode)
		}
		items = append(items, item)
	}
	return items
}
