//go:build linux

// Package routing_test drives the built postern with a real API server. Plain
// servers at pods' addresses stand in for pods and kubelets.
package routing_test

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	metricsAddress = "127.0.0.1:9100"
	egressLabel    = "egress.k3s.io/cluster"
)

// A cluster is a server whose configuration file a test can change.
type cluster struct {
	*lab.Server

	lab *lab.Lab
}

func startCluster(t *testing.T, configuration string, args ...string) cluster {
	t.Helper()
	l := lab.New(t)
	host := l.Host(t, "server")
	host.WriteFile(t, "/etc/postern/config.yaml", configuration)
	args = append([]string{"--disable-scheduler", "--disable-controller-manager", "--disable=coredns", "--metrics-address=" + metricsAddress}, args...)
	return cluster{host.StartServer(t, args...), l}
}

// reload puts another configuration in force, and returns the log from just before.
func (c cluster) reload(t *testing.T, configuration string) lab.Log {
	t.Helper()
	log := c.Log().FromNow()
	c.Host.WriteFile(t, "/etc/postern/config.yaml", configuration)
	c.Signal(t, syscall.SIGHUP)
	log.Wait(t, "Configuration reloaded")
	return log
}

// join starts a tunnel-only agent, and registers its Node.
func (c cluster) join(t *testing.T, h *lab.Host, edits ...func(*corev1.Node)) *lab.Agent {
	t.Helper()
	agent := h.StartAgent(t, c.Server, "--disable-kubelet")
	agent.WaitReady(t)
	c.StandInNode(t, h, edits...)
	c.WaitLog(t, "updating Node "+h.Name+" IP")
	return agent
}

// addPod returns once the server has indexed the pod.
func (c cluster) addPod(t *testing.T, h *lab.Host, name string, edits ...func(*corev1.Pod)) *corev1.Pod {
	t.Helper()
	pod := c.StandInPod(t, h, name, edits...)
	c.awaitRoute(t, "default/"+name)
	return pod
}

func (c cluster) awaitRoute(t *testing.T, parts ...string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprint("a route with ", parts), func() error {
		listing := c.Host.Postern(t, "routes").OK(t)
		for line := range strings.Lines(listing) {
			if lacks(line, parts...) == nil {
				return nil
			}
		}
		return fmt.Errorf("the routes are:\n%s", listing)
	})
}

func (c cluster) deletePod(t *testing.T, name string) {
	t.Helper()
	must(t, c.Client(t).CoreV1().Pods("default").Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func (c cluster) setStatus(t *testing.T, pod *corev1.Pod) {
	t.Helper()
	_, err := c.Client(t).CoreV1().Pods("default").UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
	must(t, err)
}

// fetch gets a page through the egress socket.
func (c cluster) fetch(target string) (string, error) {
	return traffic.Route{Socket: c.EgressSocket(), Target: target}.Get()
}

// expect checks that a fetch gives a page, or a failure, with each of the parts.
func (c cluster) expect(t *testing.T, target string, parts ...string) {
	t.Helper()
	if err := c.gives(target, parts...); err != nil {
		t.Error(err)
	}
}

func (c cluster) gives(target string, parts ...string) error {
	page, err := c.fetch(target)
	if err != nil {
		page = err.Error()
	}
	if err := lacks(page, parts...); err != nil {
		return fmt.Errorf("%s: %w", target, err)
	}
	return nil
}

func (c cluster) explain(t *testing.T, args ...string) lab.Result {
	t.Helper()
	return c.Host.Postern(t, append([]string{"explain"}, args...)...)
}

func (c cluster) connections(t *testing.T) egress.Connections {
	t.Helper()
	return decode[egress.Connections](t, c.Host.Postern(t, "connections", "-o", "json").OK(t))
}

func (c cluster) metric(t *testing.T, series string) float64 {
	t.Helper()
	page, err := c.Host.Get("http://" + metricsAddress + "/metrics")
	must(t, err)
	value, err := traffic.Sample(page, series)
	must(t, err)
	return value
}

// witness answers on each port of a host with the host's name and who called,
// which shows the route whatever Postern says about it. A tunnel's far end calls
// from the host itself.
func (c cluster) witness(t *testing.T, h *lab.Host, ports ...int) {
	t.Helper()
	for _, port := range ports {
		h.Serve(t, ":"+strconv.Itoa(port), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			way := "tunnel"
			if from := netip.MustParseAddrPort(r.RemoteAddr).Addr(); from == c.Host.IP || from == c.Host.IP6 {
				way = "direct"
			}
			// A connection that the API server kept would keep its route, too.
			w.Header().Set("Connection", "close")
			_, _ = fmt.Fprintln(w, way, "to", h.Name)
		}))
	}
}

// kubelet answers any request, such as for a log, with the host's name.
func kubelet(t *testing.T, h *lab.Host) {
	t.Helper()
	server := &httptest.Server{Listener: h.Listen(t, ":10250"), Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintln(w, "kubelet of", h.Name)
	})}}
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError) // explain --dial sends no handshake
	server.StartTLS()
	t.Cleanup(server.Close)
}

// anyKubelet has the API server accept the certificate of a stand-in kubelet.
const anyKubelet = "--kube-apiserver-arg=kubelet-certificate-authority="

func proxy(kind, name string, port int) []string {
	return []string{"get", "--raw", fmt.Sprintf("/api/v1/namespaces/default/%s/%s:%d/proxy/", kind, name, port)}
}

func at(ip string, port int) string { return net.JoinHostPort(ip, strconv.Itoa(port)) }

func withIPs(ips ...string) func(*corev1.Pod) {
	return func(p *corev1.Pod) {
		for _, ip := range ips {
			p.Status.PodIPs = append(p.Status.PodIPs, corev1.PodIP{IP: ip})
		}
	}
}

func onHostNetwork(port int32) func(*corev1.Pod) {
	return func(p *corev1.Pod) {
		p.Spec.HostNetwork = true
		p.Spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: port}}
	}
}

func withAddress(kind corev1.NodeAddressType, address string) func(*corev1.Node) {
	return func(n *corev1.Node) {
		n.Status.Addresses = append(n.Status.Addresses, corev1.NodeAddress{Type: kind, Address: address})
	}
}

func lacks(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is missing from: %s", part, text)
		}
	}
	return nil
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	if err := lacks(text, parts...); err != nil {
		t.Error(err)
	}
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	must(t, json.Unmarshal([]byte(text), &value))
	return value
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
