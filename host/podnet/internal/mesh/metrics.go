package mesh

import "github.com/prometheus/client_golang/prometheus"

// Metrics outlast a Mesh, which is made anew when the node's settings change.
type Metrics struct {
	prometheus.Collector
	sentDirect, sentRelayed, receivedDirect, receivedRelayed prometheus.Counter
}

// NewMetrics returns metrics that are not registered.
func NewMetrics() *Metrics {
	bytes := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "postern_wireguard_bytes_total", Help: "Bytes of WireGuard packets between this node and others.",
	}, []string{"direction", "path"})
	return &Metrics{
		bytes,
		bytes.WithLabelValues("sent", "direct"), bytes.WithLabelValues("sent", "relay"),
		bytes.WithLabelValues("received", "direct"), bytes.WithLabelValues("received", "relay"),
	}
}
