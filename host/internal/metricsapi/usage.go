package metricsapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// summaryWindow is about how far apart the samples behind the kubelet's own rate are.
	summaryWindow = 10 * time.Second
	// minWindow is the least time over which a rate says anything.
	minWindow = 5 * time.Second
	// No machine has more, and sums of these still fit the API's numbers.
	maxCores = 1 << 16
	maxValue = 1 << 50
	// maxContainers bounds what one node makes a server keep.
	maxContainers = 2000
)

// A sample is what a node or a container had used at one time, by the node's clock.
type sample struct {
	at, started time.Time
	cpuSeconds  float64
	memory      int64
	// cores is the CPU rate over window, which is zero while the rate is unknown.
	cores  float64
	window time.Duration
}

func (s *sample) setRate(cores float64, window time.Duration) {
	if cores >= 0 && cores <= maxCores {
		s.cores, s.window = cores, window
	}
}

// usage holds one node's samples by pod and container. The node's own has the zero value for both.
// It does not change once it is in the cache.
type usage map[types.NamespacedName]map[string]*sample

func (u usage) node() *sample { return u[types.NamespacedName{}][""] }

// parseCounters reads a kubelet's /metrics/resource. It leaves out what lacks CPU or memory, or makes no sense.
func parseCounters(text []byte) (usage, error) {
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err != nil {
		return nil, fmt.Errorf("its kubelet's metrics cannot be read: %w", err)
	}
	u := usage{}
	for _, level := range []string{"node", "container"} {
		cpu := families[level+"_cpu_usage_seconds_total"].GetMetric()
		if len(cpu) > maxContainers {
			return nil, fmt.Errorf("its kubelet reports more than %d containers", maxContainers)
		}
		memory, started := gauges(families[level+"_memory_working_set_bytes"]), gauges(families[level+"_start_time_seconds"])
		for _, metric := range cpu {
			of, seconds := seriesOf(metric), metric.GetCounter().GetValue()
			used, known := memory[of]
			named := level == "node" && of == series{} || level == "container" && len(validation.IsDNS1123Label(of.container)) == 0
			if !known || !named || !plausible(seconds) || metric.GetTimestampMs() <= 0 || metric.GetTimestampMs() >= 1<<43 {
				continue
			}
			if u[of.pod] == nil {
				u[of.pod] = map[string]*sample{}
			}
			u[of.pod][of.container] = &sample{
				at: time.UnixMilli(metric.GetTimestampMs()), started: time.Unix(int64(started[of]), 0), cpuSeconds: seconds, memory: int64(used),
			}
		}
	}
	if u.node() == nil {
		return nil, errors.New("its kubelet reports no usage yet")
	}
	return u, nil
}

// plausible is false for NaN too.
func plausible(value float64) bool { return value >= 0 && value <= maxValue }

type series struct {
	pod       types.NamespacedName
	container string
}

func seriesOf(metric *dto.Metric) (s series) {
	for _, label := range metric.GetLabel() {
		switch label.GetName() {
		case "namespace":
			s.pod.Namespace = label.GetValue()
		case "pod":
			s.pod.Name = label.GetValue()
		case "container":
			s.container = label.GetValue()
		}
	}
	return s
}

func gauges(family *dto.MetricFamily) map[series]float64 {
	values := map[series]float64{}
	for _, metric := range family.GetMetric() {
		if value := metric.GetGauge().GetValue(); plausible(value) {
			values[seriesOf(metric)] = value
		}
	}
	return values
}

// rateSince sets each rate that two samples give. A restart between them voids the pair.
func (u usage) rateSince(before usage) {
	for pod, containers := range u {
		for name, now := range containers {
			was := before[pod][name]
			switch {
			case was == nil || !was.started.Equal(now.started) || was.cpuSeconds > now.cpuSeconds || was.at.After(now.at):
				// A container's counter began at zero.
				if age := now.at.Sub(now.started); age >= minWindow && age <= keepFor {
					now.setRate(now.cpuSeconds/age.Seconds(), age)
				}
			case now.at.Sub(was.at) < minWindow:
				containers[name] = was // the kubelet has hardly looked since
			default:
				window := now.at.Sub(was.at)
				now.setRate((now.cpuSeconds-was.cpuSeconds)/window.Seconds(), window)
			}
		}
	}
}

// rateFromSummary sets each rate that a kubelet's /stats/summary has.
func (u usage) rateFromSummary(text []byte) error {
	type stats struct {
		Name string
		CPU  struct{ UsageNanoCores *uint64 }
	}
	var summary struct {
		Node stats
		Pods []struct {
			PodRef     types.NamespacedName
			Containers []stats
		}
	}
	if err := json.Unmarshal(text, &summary); err != nil {
		return fmt.Errorf("its kubelet's summary cannot be read: %w", err)
	}
	set := func(s *sample, from stats) {
		if s != nil && from.CPU.UsageNanoCores != nil {
			s.setRate(float64(*from.CPU.UsageNanoCores)/1e9, summaryWindow)
		}
	}
	set(u.node(), summary.Node)
	for _, pod := range summary.Pods {
		for _, container := range pod.Containers {
			set(u[pod.PodRef][container.Name], container)
		}
	}
	return nil
}
