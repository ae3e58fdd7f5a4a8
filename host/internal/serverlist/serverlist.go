// Package serverlist tells agents which servers there are, and reports which of
// them an agent has reached. Managed and attached mode differ only in the Source.
package serverlist

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/tunnel"
)

// A Source knows the cluster.
type Source interface {
	Servers() []tunnel.ServerInfo
	PodNetworks(*config.Config) []netip.Prefix
}

// Announce gives the agents their resume time-out, and sends them the settings now and after each reload.
// Call again whenever the source may have changed.
func Announce(source Source, live *config.Live, agents *tunnel.Server) (again func()) {
	agents.SetResumeTimeout(live.Current().TunnelResumeTimeout)
	var mu sync.Mutex // keeps an older announcement from overtaking a newer one
	again = func() {
		mu.Lock()
		defer mu.Unlock()
		cfg := live.Current()
		agents.Announce(tunnel.Settings{Mode: string(cfg.EgressSelectorMode), ClusterCIDRs: source.PodNetworks(cfg), Servers: source.Servers()})
	}
	live.OnChange(func(*config.Config) { again() })
	again()
	return again
}

// Sessions returns the IDs of the servers to which the client holds a session, and its line in status.
func Sessions(client *tunnel.Client, seed string) (ids []string, item health.Item) {
	for _, server := range client.Connected() {
		ids = append(ids, server.ID)
	}
	item = health.Item{Name: "sessions", Gates: true, Healthy: len(ids) > 0, Detail: "to " + strings.Join(ids, ", ")}
	if !item.Healthy {
		item.Detail = fmt.Sprintf("none; check that this node can reach %s, and see the log for the cause", seed)
	}
	return ids, item
}
