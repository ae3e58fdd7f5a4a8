//go:build linux

package operate

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

const (
	metricsURL    = "http://127.0.0.1:9654"
	prometheusURL = "http://127.0.0.1:9090"
)

var (
	metricName = regexp.MustCompile(`\b(?:postern|process)_[a-z0-9_]+`)
	metricType = regexp.MustCompile(`(?m)^# TYPE (\S+) `)
)

func TestWatchingARunningServer(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	hq, edge := l.Host(t, "hq"), l.Host(t, "edge")
	edge.CutOff(t)
	plugins := filepath.Dir(hq.WriteFile(t, "plugins/README", ""))
	hq.WriteFile(t, "/etc/postern/config.yaml", "egress-selector-mode: pod\n")
	server := hq.StartServer(t, "--disable-agent", "--disable-scheduler", "--disable-controller-manager",
		"--metrics-address=127.0.0.1:9654", "--plugins-dir="+plugins, "--access-log=-", "--supervisor-metrics")
	agent := edge.StartAgent(t, server, "--disable-kubelet", "--metrics-address=127.0.0.1:9654")
	agent.WaitReady(t)
	server.StandInNode(t, edge)
	pod := server.StandInPod(t, edge, "web")
	server.WaitKubectl(t, "web", "get", "--raw", "/api/v1/namespaces/default/pods/web:8080/proxy/")
	hq.Postern(t, "etcd-snapshot", "save").OK(t)

	t.Run("status covers each part", func(t *testing.T) {
		waitFor(t, hq, metricsURL+"/readyz", "ok")
		waitFor(t, edge, metricsURL+"/readyz", "ok")
		status := hq.Postern(t, "status").OK(t)
		for _, row := range []string{"agents +edge", "certificates +expiry", "components +kube-apiserver", "etcd +hq", "policies +.*pod", `snapshots +\S+`} {
			if !regexp.MustCompile("(?m)^" + row + " +ok").MatchString(status) {
				t.Errorf("no healthy row matches %q in\n%s", row, status)
			}
		}
	})
	t.Run("metrics that are named exist, and all are documented", func(t *testing.T) { checkMetricNames(t, hq) })
	t.Run("Prometheus runs the alerts and the dashboard", func(t *testing.T) {
		startPrometheus(t, hq)
		checkDashboard(t, hq)
		checkRules(t, hq)
		hq.WriteFile(t, "plugins/broken.wasm", "not a module")
		checkRules(t, hq, "PosternCheckFailing", "PosternPolicyNotLoaded")
		hq.Postern(t, "status").Fails(t, "broken", "FAILING", "unhealthy: policies")
		waitFor(t, hq, metricsURL+"/readyz", "ok")
	})
	t.Run("a NetworkPolicy is flagged while nothing enforces it", func(t *testing.T) { checkNetworkPolicies(t, server) })
	t.Run("the supervisor serves metrics to those who may get them", func(t *testing.T) { checkSupervisorMetrics(t, server, edge) })
	t.Run("support bundles hold no secret", func(t *testing.T) { checkBundlesWhileRunning(t, server, edge) })
	t.Run("SIGHUP applies a good file and survives a bad one", func(t *testing.T) {
		hq.WriteFile(t, "/etc/postern/config.yaml", "egress-selector-mode: sideways\n")
		server.Signal(t, syscall.SIGHUP)
		server.WaitLog(t, "Configuration not reloaded", "config.yaml:1")
		hq.Postern(t, "explain", "--dial", pod.Status.PodIP+":8080").OK(t)

		hq.WriteFile(t, "/etc/postern/config.yaml", "egress-selector-mode: agent\ntls-san: new.example\n")
		server.Signal(t, syscall.SIGHUP)
		server.WaitLog(t, "only after a restart", "tls-san")
		server.WaitLog(t, "Tunnel server egress proxy mode: agent")
	})
	t.Run("an agent answers for itself, and is missed when it stops", func(t *testing.T) {
		edge.Postern(t, "status").OK(t)
		edge.Postern(t, "routes").Fails(t, "it is an agent")
		agent.Stop(t)
		server.WaitLog(t, "agent disconnected", "edge")
		server.WaitLog(t, `"status":200`, `"agent":"edge"`) // the access log's line for the stream that ended with it
		hq.Postern(t, "status").Fails(t, "not connected; check postern agent")
		waitFor(t, hq, metricsURL+"/readyz", "ok")
	})
	t.Run("a bundle needs no process and no valid configuration", func(t *testing.T) { checkBundleWhileDown(t, edge) })
	t.Run("a purge asks, and leaves what a restore needs", func(t *testing.T) { checkPurge(t, server) })
}

func waitFor(t *testing.T, h *lab.Host, url, want string) {
	t.Helper()
	lab.Eventually(t, url, func() error {
		body, err := h.Get(url)
		if err == nil && !strings.Contains(body, want) {
			err = fmt.Errorf("no %q in %q", want, body)
		}
		return err
	})
}

func checkMetricNames(t *testing.T, h *lab.Host) {
	scrape, err := h.Get(metricsURL + "/metrics")
	must(t, err)
	served := map[string]bool{}
	for _, match := range metricType.FindAllStringSubmatch(scrape, -1) {
		served[match[1]] = true
	}
	files := shipped(t, "configs/monitoring/*", "docs/operations.md")
	for path, text := range files {
		for _, name := range metricName.FindAllString(text, -1) {
			if !served[strings.TrimSuffix(name, "_bucket")] {
				t.Errorf("%s names %s, which the server does not have", path, name)
			}
		}
	}
	for name := range served {
		if strings.HasPrefix(name, "postern_") && !strings.Contains(files[filepath.Join(lab.Checkout(), "docs/operations.md")], "`"+name+"`") {
			t.Errorf("docs/operations.md does not list %s", name)
		}
	}
}

func startPrometheus(t *testing.T, h *lab.Host) {
	t.Helper()
	settings := h.WriteFile(t, "prometheus.yaml", fmt.Sprintf(`
global: {scrape_interval: 2s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: postern, static_configs: [{targets: ["127.0.0.1:9654"]}]}]
`, filepath.Join(lab.Checkout(), "configs/monitoring/alerts.yaml")))
	h.Start(t, prometheus.Path(t), "--config.file="+settings, "--storage.tsdb.path=tsdb", "--web.listen-address=127.0.0.1:9090").
		WaitLog(t, "ready to receive")
}

func askPrometheus[Data any](h *lab.Host, path string) (Data, error) {
	var answer struct{ Data Data }
	body, err := h.Get(prometheusURL + "/api/v1/" + path)
	if err == nil {
		err = json.Unmarshal([]byte(body), &answer)
	}
	return answer.Data, err
}

func checkDashboard(t *testing.T, h *lab.Host) {
	t.Helper()
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	for _, text := range shipped(t, "configs/monitoring/dashboard.json") {
		must(t, json.Unmarshal([]byte(text), &dashboard))
	}
	if len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panel")
	}
	variables := strings.NewReplacer("$instance", ".*", "$__rate_interval", "5m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			lab.Eventually(t, "data for the panel "+panel.Title, func() error {
				data, err := askPrometheus[struct{ Result []json.RawMessage }](h, "query?query="+url.QueryEscape(variables.Replace(target.Expr)))
				if err == nil && len(data.Result) == 0 {
					err = fmt.Errorf("%s gives no series", target.Expr)
				}
				return err
			})
		}
	}
}

// checkRules waits until every rule evaluates, and the conditions of just these alerts hold.
func checkRules(t *testing.T, h *lab.Host, want ...string) {
	t.Helper()
	type rule struct{ Name, State, Health, LastError string }
	lab.Eventually(t, fmt.Sprintf("the alerts %q", want), func() error {
		data, err := askPrometheus[struct{ Groups []struct{ Rules []rule } }](h, "rules")
		if err != nil {
			return err
		}
		raised := map[string]bool{}
		for _, group := range data.Groups {
			for _, r := range group.Rules {
				if r.Health != "ok" {
					return fmt.Errorf("%s is %s: %s", r.Name, r.Health, r.LastError)
				}
				if r.State != "inactive" {
					raised[r.Name] = true
				}
			}
		}
		if got := slices.Sorted(maps.Keys(raised)); len(data.Groups) == 0 || !slices.Equal(got, want) {
			return fmt.Errorf("%q are raised, in %d groups", got, len(data.Groups))
		}
		return nil
	})
}
