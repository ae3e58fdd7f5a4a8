package routes

import (
	"log/slog"
	"net"
	"net/netip"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/claimed"
)

// Module provides the *Index and the controller that fills it.
var Module = fx.Module("routes", fx.Provide(
	func(log *slog.Logger, cfg *config.Config, metrics prometheus.Registerer) *Index {
		x := NewIndex(log, Networks{Cluster: cfg.ClusterCIDR, Service: cfg.ServiceCIDR, Self: self(cfg), Attached: cfg.Attached()})
		x.register(promauto.With(metrics))
		return x
	},
	func(x *Index) controllers.Out { return controllers.Out{Controller: x.Controller()} },
))

// self lists every address by which this host is known.
func self(cfg *config.Config) Server {
	if cfg.Kubeconfig == config.InCluster {
		return Server{} // its addresses are rightly a pod's or a node's
	}
	s := Server{Name: cfg.NodeName, IPs: slices.Concat(cfg.NodeIP, cfg.NodeExternalIP, []netip.Addr{cfg.AdvertiseAddress})}
	local, _ := net.InterfaceAddrs() // the configured ones remain
	for _, address := range local {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			s.IPs = append(s.IPs, prefix.Addr())
		}
	}
	for _, name := range slices.Concat(cfg.TLSSAN, cfg.NodeInternalDNS, cfg.NodeExternalDNS) {
		s.IPs, s.Names = claimed.AppendIP(s.IPs, name), append(s.Names, name)
	}
	return s
}

func (x *Index) register(metrics promauto.Factory) {
	for kind, count := range map[string]func() int{
		"node":           func() int { return x.Size().Nodes },
		"pod":            func() int { return x.Size().Pods },
		"service":        func() int { return x.Size().Services },
		"endpoint-slice": func() int { return x.Size().EndpointSlices },
	} {
		metrics.NewGaugeFunc(prometheus.GaugeOpts{
			Name:        "postern_routes_objects",
			Help:        "Objects in the route index.",
			ConstLabels: prometheus.Labels{"kind": kind},
		}, func() float64 { return float64(count()) })
	}
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "postern_routes_shared_addresses",
		Help: "Addresses that are the first of one node and are claimed by another too.",
	}, func() float64 { return float64(len(x.Clashes())) })
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "postern_routes_ambiguous_addresses",
		Help: "Shared addresses at which two or more nodes have no alias.",
	}, func() (count float64) {
		for _, shared := range x.Clashes() {
			if len(slices.DeleteFunc(shared.Nodes, func(n *Node) bool { return n.Alias != "" })) > 1 {
				count++
			}
		}
		return count
	})
}
