package egress

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

const resultOK = "ok"

var (
	openDesc  = prometheus.NewDesc("postern_egress_open_connections", "Connections that are open now.", []string{"route"}, nil)
	bytesDesc = prometheus.NewDesc("postern_egress_bytes_total", "Bytes sent to destinations (up) and received from them (down).", []string{"route", "direction"}, nil)
)

type metrics struct {
	tracker     *Tracker
	connections *prometheus.CounterVec
	connect     *prometheus.HistogramVec
	fallbacks   prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, tracker *Tracker) *metrics {
	factory := promauto.With(registerer)
	m := &metrics{
		tracker: tracker,
		connections: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "postern_egress_connections_total",
			Help: "Connections asked for, by route and by result: ok, or the reason of the failure.",
		}, []string{"route", "result"}),
		connect: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "postern_egress_connect_seconds",
			Help:    "Time from a request to its connection, with the policies and the far dial.",
			Buckets: []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 8},
		}, []string{"route"}),
		fallbacks: factory.NewCounter(prometheus.CounterOpts{
			Name: "postern_egress_fallbacks_total",
			Help: "Direct dials that replaced a tunnel which could not be used.",
		}),
	}
	factory.NewCounterFunc(prometheus.CounterOpts{
		Name: "postern_egress_access_log_dropped_total",
		Help: "Lines that the access log lost because its file was slow or could not be written.",
	}, func() float64 { return float64(tracker.access.Dropped()) })
	// A series that appears with its first failure would show no increase.
	for _, via := range []Via{ViaNone, ViaDirect, ViaTunnel} {
		for reason := range statuses {
			m.connections.WithLabelValues(string(via), string(reason))
		}
		if via != ViaNone {
			m.connections.WithLabelValues(string(via), resultOK)
			m.connect.WithLabelValues(string(via))
		}
	}
	registerer.MustRegister(m)
	return m
}

func (m *metrics) connected(r Record) {
	m.connections.WithLabelValues(string(r.Via), resultOK).Inc()
	m.connect.WithLabelValues(string(r.Via)).Observe(r.ConnectSeconds)
}

func (m *metrics) failed(r Record) {
	m.connections.WithLabelValues(string(r.Via), string(r.Failure.Reason)).Inc()
}

func (m *metrics) Describe(ch chan<- *prometheus.Desc) {
	ch <- openDesc
	ch <- bytesDesc
}

func (m *metrics) Collect(ch chan<- prometheus.Metric) {
	totals := m.tracker.totals()
	for _, via := range []Via{ViaDirect, ViaTunnel} {
		sum := totals[via]
		ch <- prometheus.MustNewConstMetric(openDesc, prometheus.GaugeValue, float64(sum.connections), string(via))
		ch <- prometheus.MustNewConstMetric(bytesDesc, prometheus.CounterValue, float64(sum.up), string(via), "up")
		ch <- prometheus.MustNewConstMetric(bytesDesc, prometheus.CounterValue, float64(sum.down), string(via), "down")
	}
}
