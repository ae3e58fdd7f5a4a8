package routes

import (
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
)

// Module provides the *Index and the controller that fills it.
var Module = fx.Module("routes", fx.Provide(
	func(log *slog.Logger, cfg *config.Config, metrics prometheus.Registerer) *Index {
		x := NewIndex(log, Networks{Cluster: cfg.ClusterCIDR, Service: cfg.ServiceCIDR})
		x.register(promauto.With(metrics))
		return x
	},
	func(x *Index) controllers.Out { return controllers.Out{Controller: x.Controller()} },
))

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
}
