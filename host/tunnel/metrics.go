package tunnel

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"
)

// sessionEnds are the labels of postern_tunnel_sessions_ended_total. Any other cause is "lost".
var sessionEnds = map[string]error{
	"closed": errPeerClosed, "silent": errSilent, "replaced": errReplaced, "evicted": errEvicted, "protocol": errProtocol,
}

// The labels of postern_tunnel_resumes_total.
const resumeDone, resumeFailed, resumeRefused = "resumed", "failed", "refused"

type metrics struct {
	all                                     []prometheus.Collector
	sent, received, moved, stayed, rejected prometheus.Counter
	ended, resumes                          *prometheus.CounterVec
	heartbeat                               prometheus.Histogram
}

func newMetrics(s *Server) *metrics {
	m := &metrics{}
	gauge := func(name, help string, value func() int) {
		options := prometheus.GaugeOpts{Name: name, Help: help}
		m.all = append(m.all, prometheus.NewGaugeFunc(options, func() float64 { return float64(value()) }))
	}
	counters := func(name, help string, labels ...string) *prometheus.CounterVec {
		vec := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
		m.all = append(m.all, vec)
		return vec
	}
	gauge("postern_tunnel_agents", "Nodes with a session to this server.", s.nodeCount)
	gauge("postern_tunnel_streams", "Open streams, those still being dialled included.", s.streamCount)
	gauge("postern_tunnel_lanes", "Streams that have, or are opening, a connection of their own.", s.lanes.count)

	bytes := counters("postern_tunnel_bytes_total", "Bytes carried: up is towards the nodes.", "direction")
	m.sent, m.received = bytes.WithLabelValues("up"), bytes.WithLabelValues("down")
	moves := counters("postern_tunnel_moves_total", "Bulk streams that moved to a connection of their own, or failed to and stayed.", "result")
	m.moved, m.stayed = moves.WithLabelValues("moved"), moves.WithLabelValues("stayed")
	m.rejected = counters("postern_tunnel_rejections_total", "Tunnel requests that failed authentication.").WithLabelValues()
	m.ended = counters("postern_tunnel_sessions_ended_total", "Sessions that ended, by cause.", "cause")
	m.ended.WithLabelValues("lost")
	for label := range sessionEnds {
		m.ended.WithLabelValues(label)
	}
	m.resumes = counters("postern_tunnel_resumes_total",
		"Sessions that resumed on a new connection, that failed to while they had streams, and requests to resume that were refused.", "result")
	for _, result := range []string{resumeDone, resumeFailed, resumeRefused} {
		m.resumes.WithLabelValues(result)
	}
	gauge("postern_tunnel_unacknowledged_bytes", "Bytes kept to be sent again after an outage.", func() int { return int(s.unacknowledged.Kept()) })
	m.heartbeat = prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "postern_tunnel_heartbeat_seconds", Help: "Round trip of heartbeats to agents.",
		Buckets: prometheus.ExponentialBuckets(0.001, 4, 7),
	})
	m.all = append(m.all, m.heartbeat)
	return m
}

func (m *metrics) sessionEnded(cause error) {
	label := "lost"
	for name, known := range sessionEnds {
		if errors.Is(cause, known) {
			label = name
		}
	}
	m.ended.WithLabelValues(label).Inc()
}

// Register adds the server's metrics to registry.
func (s *Server) Register(registry prometheus.Registerer) (err error) {
	for _, collector := range s.metrics.all {
		err = errors.Join(err, registry.Register(collector))
	}
	return err
}

func (s *Server) nodeCount() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.sessions)
}
