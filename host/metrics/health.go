package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/health"
)

var (
	buildInfo = prometheus.NewDesc("postern_build_info", "Always 1, with the version as a label.", []string{"version"}, nil)
	ready     = prometheus.NewDesc("postern_ready", "1 while /readyz succeeds.", nil, nil)
	unhealthy = prometheus.NewDesc("postern_unhealthy_items", "Items that postern status marks as failing, by check.", []string{"check"}, nil)
)

type healthCollector struct{ monitor *health.Monitor }

func (healthCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- buildInfo
	descs <- ready
	descs <- unhealthy
}

func (c healthCollector) Collect(metrics chan<- prometheus.Metric) {
	report := c.monitor.Recent()
	isReady := 0.0
	if report.Ready {
		isReady = 1
	}
	metrics <- prometheus.MustNewConstMetric(buildInfo, prometheus.GaugeValue, 1, report.Version)
	metrics <- prometheus.MustNewConstMetric(ready, prometheus.GaugeValue, isReady)
	for _, result := range report.Checks {
		failing := 0.0
		for _, item := range result.Items {
			if !item.Healthy {
				failing++
			}
		}
		metrics <- prometheus.MustNewConstMetric(unhealthy, prometheus.GaugeValue, failing, result.Name)
	}
}
