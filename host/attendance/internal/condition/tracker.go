package condition

import (
	"time"

	"github.com/postern-project/postern/host/tunnel"
)

const (
	// grace is how long a node may lack a session before this server says so.
	grace = 15 * time.Second
	// startGrace is longer, since agents must first learn of a server that has started.
	startGrace = 30 * time.Second
	// Nodes that were lost within sameOutage of each other get more time while
	// they are still returning, up to maxGrace: a server takes them one by one.
	sameOutage = 10 * time.Second
	maxGrace   = 5 * time.Minute
)

// A state is what one server says of one Node. It is stored in etcd, and those
// of a missing session are the condition's reasons too.
type state string

const (
	connected state = "Connected"
	// expected is a Node that has no session, and is within its grace.
	expected       state = "Expected"
	noAgent        state = "NoAgent"
	agentStopped   state = "AgentStopped"
	linkSilent     state = "LinkSilent"
	connectionLost state = "ConnectionLost"
	evicted        state = "Evicted"
)

var stateAfter = map[tunnel.Loss]state{
	tunnel.LossBroken: connectionLost, tunnel.LossSilent: linkSilent, tunnel.LossStopped: agentStopped, tunnel.LossEvicted: evicted,
}

// sessions is the part of *tunnel.Server that a tracker reads.
type sessions interface {
	Agent(node string) (tunnel.AgentInfo, bool)
	RecentLoss(node string) tunnel.Loss
}

// A tracker turns one server's sessions into states that do not follow every short break.
type tracker struct {
	started time.Time
	states  map[string]state
	missing map[string]*absence // the nodes that are within their grace
}

type absence struct {
	since, deadline time.Time
	cause           state
}

func newTracker(started time.Time) *tracker {
	return &tracker{started: started, states: map[string]state{}, missing: map[string]*absence{}}
}

// observe brings the states up to date. It must be called again soon while any node is missing.
func (t *tracker) observe(now time.Time, nodes map[string]bool, agents sessions) {
	for name := range t.states {
		if !nodes[name] {
			delete(t.states, name)
			delete(t.missing, name)
		}
	}
	outages := map[time.Time]bool{} // when the nodes that have just returned were lost
	for name := range nodes {
		away := t.missing[name]
		switch _, here := agents.Agent(name); {
		case here:
			if t.states[name] = connected; away != nil {
				outages[away.since] = true
				delete(t.missing, name)
			}
		case t.states[name] == "":
			t.states[name] = expected
			t.missing[name] = &absence{now, later(now.Add(grace), t.started.Add(startGrace)), noAgent}
		case t.states[name] == connected:
			t.states[name] = expected
			t.missing[name] = &absence{now, now.Add(grace), connectionLost}
		}
	}
	for name, away := range t.missing {
		if cause, known := stateAfter[agents.RecentLoss(name)]; known {
			away.cause = cause
		}
		for since := range outages {
			if since.Sub(away.since).Abs() <= sameOutage {
				away.deadline = later(away.deadline, now.Add(grace))
			}
		}
		if !now.Before(away.deadline) || now.Sub(away.since) >= maxGrace {
			t.states[name] = away.cause
			delete(t.missing, name)
		}
	}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
