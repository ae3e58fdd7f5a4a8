package egress

import (
	"context"
	"math/rand/v2"
	"net"
	"time"

	"github.com/postern-project/postern/host/tunnel"
)

// Tunnels is what the Router needs of a *tunnel.Server, whose methods these are.
type Tunnels interface {
	Dial(ctx context.Context, node string, target tunnel.Target) (Stream, error)
	Agent(node string) (tunnel.AgentInfo, bool)
	Expected(node string) bool
	Changed() <-chan struct{}
}

// ServerTunnels makes Tunnels of a tunnel server.
type ServerTunnels struct{ *tunnel.Server }

// Dial implements Tunnels.
func (t ServerTunnels) Dial(ctx context.Context, node string, target tunnel.Target) (Stream, error) {
	stream, err := t.Server.Dial(ctx, node, target)
	if err != nil {
		return nil, err
	}
	return tunnelStream{stream}, nil
}

type tunnelStream struct{ *tunnel.Stream }

func (s tunnelStream) Splice(client net.Conn) { tunnel.Splice(client, s.Stream) }

func (s tunnelStream) Transferred() (up, down int64) { return s.Traffic() }

// AgentState describes a node's agent as this server sees it.
type AgentState struct {
	Node      string `json:"node"`
	Connected bool   `json:"connected"`
	// Local is set for this server's own node.
	Local bool `json:"local,omitempty"`
	// Late is set while a heartbeat is overdue, and Draining while the agent stops.
	Late             bool      `json:"late,omitempty"`
	Draining         bool      `json:"draining,omitempty"`
	Mode             string    `json:"mode,omitempty"`
	Version          string    `json:"version,omitempty"`
	Since            time.Time `json:"since,omitzero"`
	RoundTripSeconds float64   `json:"roundTripSeconds,omitempty"`
}

// Word sums the state up.
func (s AgentState) Word() string {
	switch {
	case !s.Connected:
		return "absent"
	case s.Late:
		return "late"
	case s.Draining:
		return "draining"
	}
	return "connected"
}

func (r *Router) agentState(node string) AgentState {
	info, connected := r.tunnels.Agent(node)
	return AgentState{
		Node: node, Connected: connected, Local: node == r.self.NodeName, Late: info.Late, Draining: info.Draining,
		Mode: info.Mode, Version: info.Version, Since: info.Since, RoundTripSeconds: info.RTT.Seconds(),
	}
}

func (r *Router) connected(node string) bool {
	_, ok := r.tunnels.Agent(node)
	return ok
}

// responsive reports whether a dial to the node, or through it, is likely to be answered.
func (r *Router) responsive(node string) bool {
	agent := r.agentState(node)
	return agent.Local || agent.responsive()
}

func (s AgentState) responsive() bool { return s.Connected && !s.Late && !s.Draining }

func shuffle[T any](all []T) {
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
}

// order shuffles candidates, which spreads the load, and then brings as many
// preferred ones to the front as a connection may try.
func order[T any](candidates []T, preferred func(T) bool) {
	shuffle(candidates)
	for i, front := 0, 0; i < len(candidates) && front < maxDials; i++ {
		if preferred(candidates[i]) {
			candidates[front], candidates[i] = candidates[i], candidates[front]
			front++
		}
	}
}
