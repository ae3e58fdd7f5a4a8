//go:build linux

package release

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const metricsAPIService = "apiservice/v1beta1.metrics.k8s.io"

func TestThreeServersUpgradeWithNoFailedDial(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	servers := []*lab.Server{onRelease(l.Host(t, "a")).StartServer(t, bare...)}
	for _, name := range []string{"b", "c"} {
		servers = append(servers, onRelease(l.Host(t, name)).JoinServer(t, servers[0], bare...))
	}
	var pods []string
	for _, h := range []*lab.Host{onRelease(l.Host(t, "old")), l.Host(t, "new")} {
		h.CutOff(t)
		h.StartAgent(t, servers[0], "--disable-kubelet", "--debug=false").WaitReady(t)
		servers[0].StandInNode(t, h)
		pods = append(pods, net.JoinHostPort(servers[0].StandInPod(t, h, h.Name).Status.PodIP, strconv.Itoa(lab.PodPort)))
	}

	var stops []func()
	for _, s := range servers {
		reachPod(t, s, "old")
		reachPod(t, s, "new")
		stops = append(stops, keepDialling(t, s, pods))
	}
	// A server's API server is its only client, so dials through it end before it stops and begin once it is ready.
	for i, s := range servers {
		// An old server could not answer for it, and would mark it unavailable for all.
		if registered := s.Kubectl(t, "get", metricsAPIService, "--ignore-not-found").OK(t); registered != "" {
			t.Errorf("with %s still on the release, there is\n%s", s.Host.Name, registered)
		}
		stops[i]()
		restartAs(t, s.Process, lab.Postern)
		s.WaitReady(t)
		stops[i] = keepDialling(t, s, pods)
		s.Apply(t, fmt.Sprintf(`{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": %q}}`, s.Host.Name))
	}
	for i, s := range servers {
		s.Kubectl(t, "get", "configmaps", "a", "b", "c").OK(t)
		s.WaitKubectl(t, "NodeMetrics", "api-resources")
		stops[i]()
	}
}

// keepDialling fetches a page from each target through the server, at once and then until it is stopped.
func keepDialling(t *testing.T, s *lab.Server, targets []string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var dialling sync.WaitGroup
	for _, target := range targets {
		dialling.Go(func() {
			for ticks := time.Tick(100 * time.Millisecond); ; {
				if _, err := (traffic.Route{Socket: s.EgressSocket(), Target: target}).Get(); err != nil {
					t.Errorf("a dial to %s through %s failed: %v", target, s.Host.Name, err)
					return
				}
				select {
				case <-ctx.Done():
					return
				case <-ticks:
				}
			}
		})
	}
	stop = func() { cancel(); dialling.Wait() }
	t.Cleanup(stop)
	return stop
}

// Each agent joins a server of the other build, and runs a real kubelet on what that server tells it.
func TestNodesOfEitherBuildRunPodsUnderTheOther(t *testing.T) {
	t.Parallel()
	lab.NeedRoot(t)
	l := lab.New(t)
	server := l.Host(t, "hq").StartServer(t, "--egress-selector-mode=pod", "--disable-agent", "--disable-scheduler", "--disable=coredns", "--debug=false")
	addNode := func(h *lab.Host) {
		h.CutOff(t, server.Host)
		h.StartAgent(t, server, "--debug=false", "--disable-kube-proxy").WaitReady(t)
		server.Apply(t, fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata: {name: %[1]s}
spec:
  nodeName: %[1]s
  containers: [{name: main, image: %s, command: [sh, -c, "mkdir -p /www; hostname | tee /www/index.html; exec httpd -f -p 8080 -h /www"]}]
`, h.Name, lab.BusyboxImage))
		server.WaitKubectl(t, h.Name, "logs", h.Name)
		reachPod(t, server, h.Name)
	}
	addNode(onRelease(l.NodeHost(t, "old")))
	server.WaitKubectl(t, "old", "top", "node", "old")
	// This also shows that a cluster made by today's build can go back. Discovery would fail on an APIService that was left.
	restartAs(t, server.Process, lab.Release)
	lab.Eventually(t, "discovery without the metrics API", func() error {
		result := server.Kubectl(t, "api-resources")
		if strings.Contains(result.Output(), "metrics.k8s.io") {
			return errors.New(result.Output())
		}
		return result.Err()
	})
	addNode(l.NodeHost(t, "new"))
	for from, to := range map[string]string{"old": "new", "new": "old"} {
		ip := server.Kubectl(t, "get", "pod", to, "-o", "jsonpath={.status.podIP}").OK(t)
		server.WaitKubectl(t, to, "exec", from, "--", "timeout", "3", "wget", "-qO-", "http://"+ip+":8080/")
	}
}
