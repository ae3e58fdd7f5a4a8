//go:build linux

package node

import (
	"context"
	"sync"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
)

// A part is one line of the node's section in `postern status`.
type part string

const (
	partStart   part = "programs"
	partNetwork part = "pod network"
	partImages  part = "images"
)

// state holds what is wrong with each part that is in use, or nil.
type state struct {
	mu    sync.Mutex
	parts map[part]error
}

func (s *state) set(p part, problem error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.parts == nil {
		s.parts = map[part]error{}
	}
	s.parts[p] = problem
}

// optional is true on a server: one that cannot run pods still serves the API, and must stay in its load balancer.
func (n *Node) optional() bool { return n.cfg.Role == config.RoleServer }

func (n *Node) report(context.Context) []health.Item {
	n.state.mu.Lock()
	defer n.state.mu.Unlock()
	var items []health.Item
	for _, p := range []part{partStart, partNetwork, partImages} {
		problem, inUse := n.state.parts[p]
		if !inUse {
			continue
		}
		item := health.Item{Name: string(p), Healthy: problem == nil, Gates: p == partStart && !n.optional()}
		if problem != nil {
			item.Detail = problem.Error()
		}
		items = append(items, item)
	}
	return items
}
