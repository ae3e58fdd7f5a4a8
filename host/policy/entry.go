package policy

import (
	"bytes"
	"strings"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/internal/artifact"
	"github.com/postern-project/postern/host/policy/sandbox"
)

// State says whether a module runs as it was asked to.
type State string

// The states of a module.
const (
	// StateActive runs as its file and its options say.
	StateActive State = "active"
	// StateStale runs as it did before a change that was refused.
	StateStale State = "stale"
	// StateFailed should run and cannot, so its on-failure applies.
	StateFailed State = "failed"
	// StateRejected is a bad file that appeared while the server ran, and that
	// nothing asks for. It takes no part in decisions.
	StateRejected State = "rejected"
	// StateAbsent is in the list of a server that lacks a module which another runs.
	StateAbsent State = "absent"
)

// Origin says where a custom module comes from.
type Origin string

// The origins. Of modules with one name, the first in this list is used.
const (
	OriginInstalled Origin = "installed"
	OriginSource    Origin = "source"
	OriginFile      Origin = "file"
)

// entry is one module of the chain. It never changes once it is published.
type entry struct {
	name     string
	state    State
	problem  error // nil only in StateActive
	options  config.Policy
	counters *counters // outlives the entry, for as long as the name is in the chain

	// What runs; module is nil in StateFailed and StateRejected.
	module  *sandbox.Module
	running content
	since   time.Time

	// What was last asked for, so that a bad file is not compiled at every scan.
	tried attempt
}

// attempt is all that the outcome of loading a module depends on.
type attempt struct {
	module  string // its hash, or why there is none
	origin  Origin
	version int
	signed  artifact.Artifact // without the binary
	keys    artifact.Keys
	options config.Policy
}

func (e *entry) builtin() bool { return strings.HasPrefix(e.name, builtinPrefix) }

func (e *entry) monitored() bool { return e.options.Mode == config.PolicyMonitor }

func (e *entry) ask(call sandbox.Call, timeLeft time.Duration) (sandbox.Answer, error) {
	switch {
	case e.module == nil:
		return sandbox.Answer{}, e.problem
	case e.builtin():
		// It is what on-failure: pass falls back on, however late that is.
		timeLeft = e.options.Timeout
	case timeLeft <= 0:
		return sandbox.Answer{}, errNoTime
	}
	call.Limit = timeLeft
	return e.module.Ask(call)
}

// sameSandbox reports whether a loaded module can go on under other options.
func sameSandbox(a, b config.Policy) bool {
	return a.Timeout == b.Timeout && a.MemoryLimit == b.MemoryLimit && bytes.Equal(a.Settings, b.Settings)
}
