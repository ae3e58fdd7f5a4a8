package controlplane

import (
	"context"
	"log/slog"
	"slices"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/firewall"
	"github.com/postern-project/postern/host/nodeinfo"
)

// newFirewallWatcher watches the ports at which nodes and other servers reach this one.
func newFirewallWatcher(cfg *config.Config, node nodeinfo.Description, ports Ports, log *slog.Logger) *firewall.Watcher {
	needs := firewall.Needs{
		Address:  node.InternalIPs[0],
		Internal: slices.Concat(cfg.ClusterCIDR, cfg.ServiceCIDR),
		Ports:    []firewall.Port{{Number: ports.API, Protocol: firewall.TCP, Use: "the API"}},
	}
	if ports.Supervisor != ports.API {
		needs.Ports = append(needs.Ports, firewall.Port{Number: ports.Supervisor, Protocol: firewall.TCP, Use: "joining and tunnels"})
	}
	if len(cfg.DatastoreEndpoint) == 0 {
		// A first server cannot know whether others will come.
		for _, number := range []uint16{2379, 2380} {
			needs.Ports = append(needs.Ports, firewall.Port{Number: number, Protocol: firewall.TCP, Use: "etcd between servers", Optional: cfg.Server == ""})
		}
	}
	return firewall.NewWatcher(needs, log)
}

func firewallCheck(w *firewall.Watcher) health.Out {
	return health.Out{Check: health.Check{Name: "firewall", Report: func(context.Context) []health.Item { return w.Items("server's ports") }}}
}
