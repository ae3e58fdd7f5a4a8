package policy

import "github.com/prometheus/client_golang/prometheus"

var (
	answersDesc = prometheus.NewDesc("postern_policy_decisions_total",
		"Answers of each policy module; in monitor mode, what it would have done.", []string{"module", "mode", "action"}, nil)
	failuresDesc = prometheus.NewDesc("postern_policy_failures_total",
		"Calls that a policy module did not answer.", []string{"module"}, nil)
	busyDesc = prometheus.NewDesc("postern_policy_busy_seconds_total",
		"Time spent in each policy module.", []string{"module"}, nil)
	skippedDesc = prometheus.NewDesc("postern_policy_skipped_total",
		"Requests that a policy module in monitor mode was too slow to see.", []string{"module"}, nil)
	stateDesc = prometheus.NewDesc("postern_policy_state",
		"1 for the state that a policy module is in, 0 for the others.", []string{"module", "state"}, nil)
)

// collector reads the chain at each scrape, so a removed module leaves no series behind.
type collector struct{ chain *Chain }

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{answersDesc, failuresDesc, busyDesc, skippedDesc, stateDesc} {
		out <- desc
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, s := range c.chain.Status() {
		for action, n := range s.Answers {
			out <- prometheus.MustNewConstMetric(answersDesc, prometheus.CounterValue, float64(n), s.Name, string(s.Mode), action)
		}
		out <- prometheus.MustNewConstMetric(failuresDesc, prometheus.CounterValue, float64(s.Failures), s.Name)
		out <- prometheus.MustNewConstMetric(busyDesc, prometheus.CounterValue, s.BusySeconds, s.Name)
		out <- prometheus.MustNewConstMetric(skippedDesc, prometheus.CounterValue, float64(s.Skipped), s.Name)
		for _, state := range []State{StateActive, StateStale, StateFailed, StateRejected} {
			value := 0.0
			if state == s.State {
				value = 1
			}
			out <- prometheus.MustNewConstMetric(stateDesc, prometheus.GaugeValue, value, s.Name, string(state))
		}
	}
}
