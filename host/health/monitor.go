package health

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/version"
)

const (
	checkTimeout = 3 * time.Second
	// Probes and scrapes need no credentials, so they share a recent report.
	recentFor = 250 * time.Millisecond
)

// Phase is where a process is in its life.
type Phase string

// Checks run only in the running phase.
const (
	Starting Phase = "starting"
	Running  Phase = "running"
	Stopping Phase = "stopping"
)

// Report is the state of a whole process.
type Report struct {
	Version string    `json:"version"`
	Phase   Phase     `json:"phase"`
	Started time.Time `json:"started"`
	Ready   bool      `json:"ready"`   // running, and no gating item is unhealthy
	Healthy bool      `json:"healthy"` // running, and no item is unhealthy
	Checks  []Result  `json:"checks"`
}

// Result is one Check's part of a Report.
type Result struct {
	Name    string `json:"name"`
	Healthy bool   `json:"healthy"`
	Ready   bool   `json:"ready"`
	Items   []Item `json:"items"`
}

// Blockers names what keeps the process from being ready.
func (r Report) Blockers() []string {
	if r.Phase != Running {
		return []string{string(r.Phase)}
	}
	var names []string
	for _, result := range r.Checks {
		if !result.Ready {
			names = append(names, result.Name)
		}
	}
	return names
}

// Monitor runs the checks on demand.
type Monitor struct {
	started time.Time

	mu       sync.Mutex // guards the rest, and is held while checks run
	phase    Phase
	probes   []*probe
	last     Report
	lastTime time.Time
}

// NewMonitor returns a Monitor in the starting phase.
func NewMonitor() *Monitor { return &Monitor{started: time.Now(), phase: Starting} }

// Run enters the running phase, with these checks.
func (m *Monitor) Run(checks []Check) {
	probes := make([]*probe, len(checks))
	for i, check := range checks {
		probes[i] = &probe{Check: check, gates: true}
	}
	slices.SortStableFunc(probes, func(a, b *probe) int { return strings.Compare(a.Name, b.Name) })
	m.enter(Running, probes)
}

// Stop enters the stopping phase. No check starts after it returns.
func (m *Monitor) Stop() { m.enter(Stopping, nil) }

func (m *Monitor) enter(phase Phase, probes []*probe) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.phase, m.probes, m.lastTime = phase, probes, time.Time{}
}

// Report runs every check, side by side. Callers must not change the result.
func (m *Monitor) Report() Report { return m.since(time.Now()) }

// Recent is Report, but takes one that is a moment old.
func (m *Monitor) Recent() Report { return m.since(time.Now().Add(-recentFor)) }

func (m *Monitor) since(oldest time.Time) Report {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lastTime.After(oldest) {
		return m.last
	}
	results := make([]Result, len(m.probes))
	var all sync.WaitGroup
	for i, p := range m.probes {
		all.Go(func() { results[i] = summarize(p.Name, p.run()) })
	}
	all.Wait()
	running := m.phase == Running
	report := Report{Version: version.String(), Phase: m.phase, Started: m.started, Ready: running, Healthy: running, Checks: []Result{}}
	for _, result := range results {
		report.Ready, report.Healthy = report.Ready && result.Ready, report.Healthy && result.Healthy
		// Parts may share a name, and then a heading.
		if last := len(report.Checks) - 1; last >= 0 && report.Checks[last].Name == result.Name {
			items := slices.Concat(report.Checks[last].Items, result.Items)
			slices.SortStableFunc(items, func(a, b Item) int { return cmp.Compare(a.Name, b.Name) })
			report.Checks[last] = summarize(result.Name, items)
		} else {
			report.Checks = append(report.Checks, result)
		}
	}
	m.last, m.lastTime = report, time.Now()
	return report
}

func summarize(name string, items []Item) Result {
	return Result{
		Name:    name,
		Healthy: !slices.ContainsFunc(items, func(i Item) bool { return !i.Healthy }),
		Ready:   !slices.ContainsFunc(items, func(i Item) bool { return !i.Healthy && i.Gates }),
		Items:   append([]Item{}, items...),
	}
}

// probe keeps a check that hangs from piling up, or from holding the others up.
type probe struct {
	Check
	busy  atomic.Bool
	gates bool // whether its last answer had a gating item
}

func (p *probe) run() []Item {
	silent := []Item{{Name: p.Name, Detail: "did not answer within " + checkTimeout.String() + "; see the log", Gates: p.gates}}
	if !p.busy.CompareAndSwap(false, true) {
		return silent
	}
	ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
	defer cancel()
	answer := make(chan []Item, 1)
	go func() {
		items := p.Report(ctx)
		p.busy.Store(false)
		answer <- items
	}()
	// A check that honours its deadline gets to say what it was waiting for.
	const grace = 500 * time.Millisecond
	select {
	case items := <-answer:
		p.gates = slices.ContainsFunc(items, func(i Item) bool { return i.Gates })
		return items
	case <-time.After(checkTimeout + grace):
		return silent
	}
}
