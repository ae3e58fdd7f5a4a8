//go:build linux

// Package sites_test runs the pod network between sites behind NAT.
package sites_test

import (
	"encoding/json"
	"fmt"
	"net"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/integration/lab"
)

const (
	workloadImage = "lab.test/workload:1"
	wireGuard     = "--flannel-backend=wireguard-native"
	metricsFlag   = "--metrics-address=127.0.0.1:9100"
)

var workload = lab.GoProgram(".", "./integration/workload")

func TestMain(m *testing.M) { lab.Main(m, lab.NodeTools, workload, registryProgram) }

// webOn is a pod on a node, and a Service of the same name that leads to it.
func webOn(node, name, annotations string) string {
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, labels: {app: %[1]s}, annotations: {%[4]s}}
spec:
  nodeName: %[2]s
  terminationGracePeriodSeconds: 1
  containers: [{name: main, image: %[3]q}]
---
apiVersion: v1
kind: Service
metadata: {name: %[1]s}
spec: {selector: {app: %[1]s}, ports: [{port: 80, targetPort: 8080}]}
`, name, node, workloadImage, annotations)
}

func waitPod(t *testing.T, server *lab.Server, name string) (pod *corev1.Pod) {
	t.Helper()
	pods := server.Client(t).CoreV1().Pods(metav1.NamespaceDefault)
	lab.Eventually(t, "pod "+name, func() (err error) {
		if pod, err = pods.Get(t.Context(), name, metav1.GetOptions{}); err == nil && pod.Status.Phase != corev1.PodRunning {
			err = fmt.Errorf("its status is %v", pod.Status)
		}
		return err
	})
	return pod
}

// waitExec repeats a shell command in a pod until it prints want.
func waitExec(t *testing.T, server *lab.Server, pod, want, command string) {
	t.Helper()
	server.WaitKubectl(t, want, "exec", pod, "--", "timeout", "20", "sh", "-c", command)
}

// checkPodsReachEachOther covers each family: full-sized packets arrive, and with the sender's own address.
func checkPodsReachEachOther(t *testing.T, server *lab.Server, a, b *corev1.Pod) {
	t.Helper()
	for from, to := range map[*corev1.Pod]*corev1.Pod{a: b, b: a} {
		for i, ip := range to.Status.PodIPs {
			waitExec(t, server, from.Name, from.Status.PodIPs[i].IP+"\n1048576",
				fmt.Sprintf("wget -qO- http://%s/client && wget -qO- http://%[1]s/megabyte | wc -c", net.JoinHostPort(ip.IP, "8080")))
		}
	}
}

// waitPath repeats postern ping until its answer came by that kind of path.
func waitPath(t *testing.T, from, to *lab.Host, want podnet.PathKind) podnet.Pong {
	t.Helper()
	var pongs []podnet.Pong
	lab.Eventually(t, fmt.Sprintf("a %s path from %s to %s", want, from.Name, to.Name), func() error {
		result := from.Postern(t, "ping", to.Name, "--count=1", "-o", "json")
		if err := result.Err(); err != nil {
			return err
		}
		if err := json.Unmarshal([]byte(result.Stdout), &pongs); err != nil || pongs[0].Path != want || pongs[0].RoundTrip <= 0 {
			return fmt.Errorf("got %s (%v)", result.Stdout, err) //nolint:errorlint // it may be nil
		}
		return nil
	})
	return pongs[0]
}

// waitStatus repeats postern status until one line holds every part.
func waitStatus(t *testing.T, h *lab.Host, parts ...string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("%q in the status of %s", parts, h.Name), func() error {
		output := h.Postern(t, "status").Output()
	lines:
		for line := range strings.Lines(output) {
			for _, part := range parts {
				if !strings.Contains(line, part) {
					continue lines
				}
			}
			return nil
		}
		return fmt.Errorf("it says:\n%s", output)
	})
}

// metric reads one series of a process that was started with metricsFlag.
func metric(t *testing.T, h *lab.Host, series string) float64 {
	t.Helper()
	page, err := h.Get("http://127.0.0.1:9100/metrics")
	_, rest, _ := strings.Cut(page, "\n"+series+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, unreadable := strconv.ParseFloat(text, 64)
	if err != nil || unreadable != nil {
		t.Fatalf("%s has no %s (%v)", h.Name, series, err)
	}
	return value
}

func sentBytes(path string) string {
	return fmt.Sprintf(`postern_wireguard_bytes_total{direction="sent",path=%q}`, path)
}
