package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy/sandbox"
)

// Report is what a server tells the others of its custom modules.
type Report struct {
	Modules map[string]ModuleReport `json:"modules,omitempty"`
	// Installed is the last version of each installed module that it has acted on.
	Installed map[string]int `json:"installed,omitempty"`
}

// ModuleReport describes one module of a server's chain.
type ModuleReport struct {
	State   State  `json:"state"`
	SHA256  string `json:"sha256,omitempty"`  // of what runs
	Options string `json:"options,omitempty"` // a hash of those that bear on a decision
	Problem string `json:"problem,omitempty"`
}

// Peers is the other servers. Without one in the application, nothing is compared.
type Peers interface {
	// Reports is by server name. It holds nil for a server that has made no report.
	Reports() map[string]*Report
}

// Report describes the chain for the other servers. It is nil before the first load and after Close.
func (c *Chain) Report() *Report {
	s := c.current.Load()
	if s == nil || s.closed {
		return nil
	}
	report := &Report{Modules: map[string]ModuleReport{}, Installed: s.installed}
	for _, e := range s.without((*entry).builtin).entries {
		o := e.options
		options := fmt.Appendf(nil, "%s %s %d %d %t %s", o.Mode, o.OnFailure, o.Timeout, o.MemoryLimit, e.closesExisting(), o.Settings)
		module := ModuleReport{State: e.state, SHA256: e.running.sum, Options: short(sandbox.Sum(options))}
		if e.problem != nil {
			module.Problem = plaintext.Line(e.problem.Error(), 300)
		}
		report.Modules[e.name] = module
	}
	return report
}

func short(sum string) string { return sum[:min(len(sum), 12)] }

// differences returns, by module, how each other server would decide otherwise than this one.
func differences(own *Report, peers Peers) map[string][]string {
	found := map[string][]string{}
	if own == nil || peers == nil {
		return found
	}
	reports := peers.Reports()
	for _, server := range slices.Sorted(maps.Keys(reports)) {
		theirs := reports[server]
		if theirs == nil {
			for name := range own.Modules {
				if own.Installed[name] > 0 {
					found[name] = append(found[name], server+" has not reported; it is starting, or too old to run installed modules")
				}
			}
			continue
		}
		all := maps.Clone(own.Modules)
		maps.Copy(all, theirs.Modules)
		for name := range all {
			if how := differ(own.Modules[name], theirs.Modules[name]); how != "" {
				found[name] = append(found[name], plaintext.Line(server+" "+how, 400))
			}
		}
	}
	return found
}

func (m ModuleReport) takesPart() bool { return m.State != "" && m.State != StateRejected }

func differ(own, theirs ModuleReport) (how string) {
	switch {
	case !own.takesPart() && !theirs.takesPart():
		return ""
	case !theirs.takesPart():
		how = "does not run it"
	case theirs.SHA256 == "" && (own.SHA256 != "" || !own.takesPart()):
		how = "cannot run it"
	case own.SHA256 != theirs.SHA256:
		how = "runs sha256 " + short(theirs.SHA256)
	case own.Options != theirs.Options:
		how = "has other options or settings"
	default:
		return ""
	}
	if theirs.Problem != "" {
		how += " (" + theirs.Problem + ")"
	}
	return how
}

// withDifferences adds how the other servers differ, and the modules that only they have.
func (c *Chain) withDifferences(statuses []Status, peers Peers) []Status {
	found := differences(c.Report(), peers)
	for i, s := range statuses {
		statuses[i].Differences = found[s.Name]
		delete(found, s.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(found)) {
		statuses = append(statuses, Status{Name: name, State: StateAbsent, Answers: map[string]uint64{}, Differences: found[name]})
	}
	return statuses
}

func (c *Chain) differenceItems(peers Peers) (items []health.Item) {
	found := differences(c.Report(), peers)
	for _, name := range slices.Sorted(maps.Keys(found)) {
		items = append(items, health.Item{Name: plaintext.Line(name, 255), Detail: "the servers differ: " + strings.Join(found[name], "; ")})
	}
	return items
}
