// Package attendance compares the cluster's Nodes with the agents that hold a
// session, for postern status and for the Node condition TunnelConnected.
package attendance

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
)

// Module adds the check "agents". It never gates readiness: a missing agent is missing on every server.
var Module = fx.Module("attendance", fx.Provide(func(index *routes.Index, tunnels *tunnel.Server, live *config.Live) health.Out {
	return health.Out{Check: health.Check{Name: "agents", Report: func(context.Context) []health.Item {
		nodes, agents, cfg := index.Nodes(), tunnels.Agents(), live.Current()
		if cfg.EgressRelay && len(agents) > 0 {
			// A Node with no agent is no fault where others relay for it.
			nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *routes.Node) bool {
				_, connected := tunnels.Agent(n.Name)
				return !connected
			})
		}
		return Items(nodes, agents, cfg.EgressSelectorMode, time.Now())
	}}}
}))

// Items has one item for each agent and for each Node without one, by name.
func Items(nodes []*routes.Node, agents []tunnel.AgentInfo, mode config.Mode, now time.Time) []health.Item {
	absent := make(map[string]bool, len(nodes))
	for _, node := range nodes {
		absent[node.Name] = true
	}
	var items []health.Item
	for _, agent := range agents {
		detail := fmt.Sprintf("version %s, round trip %s, from %s for %s, streams %d",
			agent.Version, agent.RTT.Round(10*time.Microsecond), agent.Address, now.Sub(agent.Since).Round(time.Second), agent.Streams)
		switch {
		case agent.Late:
			detail = "a heartbeat is overdue, so its link may be down; " + detail
		case agent.Draining:
			detail += "; stopping"
		case !absent[agent.Node]:
			detail += "; no Node has this name yet"
		}
		delete(absent, agent.Node)
		items = append(items, health.Item{Name: agent.Node, Detail: detail, Healthy: !agent.Late})
	}
	for name := range absent {
		item := health.Item{Name: name, Detail: "not connected; check postern agent on that node, or delete the Node if it is gone"}
		if mode == config.ModeDisabled {
			item.Healthy, item.Detail = true, "not connected, and not needed in disabled mode"
		}
		items = append(items, item)
	}
	slices.SortFunc(items, func(a, b health.Item) int { return strings.Compare(a.Name, b.Name) })
	return items
}
