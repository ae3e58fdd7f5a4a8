//go:build linux

package release

import (
	"regexp"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

const (
	metricsAddress = "127.0.0.1:9654"
	metricsFlag    = "--metrics-address=" + metricsAddress
)

var (
	metricType   = regexp.MustCompile(`^# TYPE (postern_\w+ \w+)`)
	metricSeries = regexp.MustCompile(`^(postern_\w+)\{(.*)\}`)
	metricLabel  = regexp.MustCompile(`(\w+)="[^"]*"`)
)

// metricFacts lists each metric's type, and each label value that a query may select.
func metricFacts(t *testing.T, h *lab.Host) (facts []string) {
	t.Helper()
	page, err := h.Get("http://" + metricsAddress + "/metrics")
	must(t, err)
	for line := range strings.Lines(page) {
		if typed := metricType.FindStringSubmatch(line); typed != nil {
			facts = append(facts, typed[1])
		} else if series := metricSeries.FindStringSubmatch(line); series != nil {
			for _, label := range metricLabel.FindAllStringSubmatch(series[2], -1) {
				if label[1] == "version" || label[1] == "le" {
					label[0] = label[1] // their values are no promise
				}
				facts = append(facts, series[1]+"{"+label[0]+"}")
			}
		}
	}
	return facts
}
