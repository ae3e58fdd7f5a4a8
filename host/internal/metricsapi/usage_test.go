package metricsapi

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const epoch = 1_800_000_000

var web = types.NamespacedName{Namespace: "shop", Name: "web"}

// page is a kubelet's answer, at and started being seconds after epoch. The node has used twice the CPU of its one container.
func page(at, started int, cpu float64) string {
	return fmt.Sprintf(`# TYPE container_cpu_usage_seconds_total counter
container_cpu_usage_seconds_total{container="main",namespace="shop",pod="web"} %[3]g %[1]d000
# TYPE container_memory_working_set_bytes gauge
container_memory_working_set_bytes{container="main",namespace="shop",pod="web"} 1.048576e+06 %[1]d000
# TYPE container_start_time_seconds gauge
container_start_time_seconds{container="main",namespace="shop",pod="web"} %[2]d
# TYPE node_cpu_usage_seconds_total counter
node_cpu_usage_seconds_total %[4]g %[1]d000
# TYPE node_memory_working_set_bytes gauge
node_memory_working_set_bytes 1.073741824e+09 %[1]d000
`, epoch+at, epoch+started, cpu, 2*cpu)
}

func parsed(t *testing.T, text string) usage {
	t.Helper()
	u, err := parseCounters([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return u
}

func TestARateTakesTwoSamplesOfOneRun(t *testing.T) {
	before := parsed(t, page(1000, 0, 100))
	const summary = `{"node":{"cpu":{"usageNanoCores":7}},"pods":[{"podRef":{"name":"web","namespace":"shop"},
		"containers":[{"name":"main","cpu":{"usageNanoCores":300000000}},{"name":"unknown","cpu":{"usageNanoCores":1}}]}]}`
	if err := before.rateFromSummary([]byte(summary)); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		page   string
		cores  float64
		window time.Duration
	}{
		"a later sample":      {page(1020, 0, 110), 0.5, 20 * time.Second},
		"the same sample":     {page(1000, 0, 100), 0.3, summaryWindow},
		"a restart":           {page(1020, 1010, 101), 10.1, 10 * time.Second},
		"a restart just now":  {page(1020, 1019, 1), 0, 0},
		"a counter gone back": {page(1020, 0, 5), 0, 0},
		"a clock gone back":   {page(900, 0, 110), 0, 0},
		"an impossible rate":  {page(1020, 0, 1e12), 0, 0},
	} {
		now := parsed(t, c.page)
		now.rateSince(before)
		if got := now[web]["main"]; math.Abs(got.cores-c.cores) > 1e-9 || got.window != c.window || got.memory != 1<<20 {
			t.Errorf("%s gives %+v", name, got)
		}
	}
}

func TestWhatMakesNoSenseIsLeftOut(t *testing.T) {
	good := page(1000, 0, 100)
	for _, edit := range [][2]string{{"} 100 ", "} NaN "}, {"} 100 ", "} -1 "}, {"1.048576e+06", "+Inf"}, {`"main"`, "\"\x1b[2J\""}, {`"main"`, `""`}} {
		if u := parsed(t, strings.ReplaceAll(good, edit[0], edit[1])); len(u[web]) > 0 || u.node() == nil {
			t.Errorf("with %q: %v", edit[1], u)
		}
	}
	for _, text := range []string{"", "<html>", "resource_scrape_error 1\n"} {
		if _, err := parseCounters([]byte(text)); err == nil {
			t.Errorf("%q is taken for usage", text)
		}
	}
}

func FuzzKubeletAnswers(f *testing.F) {
	f.Add(page(1000, 0, 100), page(1020, 1010, 5), `{"node":{"cpu":{"usageNanoCores":18446744073709551615}}}`)
	f.Fuzz(func(t *testing.T, first, second, summary string) {
		before, _ := parseCounters([]byte(first))
		now, _ := parseCounters([]byte(second))
		now.rateSince(before)
		_ = now.rateFromSummary([]byte(summary))
		for _, containers := range now {
			for _, s := range containers {
				for name, amount := range s.resources() {
					if amount.Sign() < 0 || s.window < 0 {
						t.Fatalf("%s is %s in %+v", name, &amount, s)
					}
				}
			}
		}
	})
}
