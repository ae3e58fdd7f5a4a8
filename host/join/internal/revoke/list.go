package revoke

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"
)

// NodeState says how a node is, as the server that was asked sees it.
type NodeState string

// The states of a node.
const (
	Connected    NodeState = "connected"
	Disconnected NodeState = "disconnected"
	Revoked      NodeState = "revoked"
)

// NodeInfo describes a node that has joined, or a name that was revoked.
type NodeInfo struct {
	Name  string    `json:"name"`
	State NodeState `json:"state"`
	// Registered is set once a Node of that name has been seen.
	Registered bool `json:"registered"`
	Server     bool `json:"server"`
	// JoinedWith is as in Revocation.
	JoinedWith string `json:"joinedWith,omitempty"`
	// Since is the time of the join or of the revocation, if it is known.
	Since time.Time `json:"since,omitzero"`
	// Version is the agent's, while it is connected.
	Version string `json:"version,omitempty"`
}

// List returns the nodes by name. It needs no quorum.
func (c Commands) List(context.Context, struct{}) ([]NodeInfo, error) {
	nodes := map[string]NodeInfo{}
	revoked := c.Registry.Revoked
	for _, entry := range revoked.Values() {
		nodes[entry.Name] = NodeInfo{Name: entry.Name, State: Revoked, JoinedWith: entry.JoinedWith, Since: entry.Time}
	}
	for _, record := range c.Registry.Records.Values() {
		name := record.Node.Name
		if entry := revoked.Cached(name); entry.Exists() && entry.Value.Epoch != record.Epoch {
			continue
		}
		info := NodeInfo{Name: name, State: Disconnected, Registered: record.NodeUID != "", Server: record.Server, JoinedWith: record.JoinedWith, Since: record.Joined}
		if agent, connected := c.Agents.Agent(name); connected {
			info.State, info.Version = Connected, agent.Version
		}
		nodes[name] = info
	}
	return slices.SortedFunc(maps.Values(nodes), func(a, b NodeInfo) int { return cmp.Compare(a.Name, b.Name) }), nil
}
