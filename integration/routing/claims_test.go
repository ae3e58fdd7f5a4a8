//go:build linux

package routing_test

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

func TestNoNodeIsBelievedTooFar(t *testing.T) {
	t.Parallel()
	s := startSite(t)
	liar, outside := s.lab.Host(t, "liar"), s.lab.Host(t, "outside")
	s.lab.Resolve(t, "login.example.com", outside.IP)
	liar.CutOff(t, s.Host)
	kubelet(t, liar)
	s.join(t, liar, func(n *corev1.Node) { n.Spec.PodCIDRs = []string{"0.0.0.0/0"} },
		withAddress(corev1.NodeExternalIP, "127.0.0.1"), withAddress(corev1.NodeInternalDNS, "localhost"),
		withAddress(corev1.NodeExternalIP, s.web.Status.PodIP), withAddress(corev1.NodeExternalIP, s.Host.IP.String()),
		withAddress(corev1.NodeExternalIP, "10.43.7.7"),
		withAddress(corev1.NodeExternalIP, outside.IP.String()), withAddress(corev1.NodeExternalDNS, "login.example.com"))
	s.Host.Serve(t, ":8000", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "the server") }))
	s.witness(t, outside, 8000)
	s.witness(t, s.lab.Hub, 8000)

	t.Run("a refused claim attracts nothing", func(t *testing.T) {
		for _, host := range []string{"127.0.0.1", "localhost", s.Host.IP.String()} {
			s.expect(t, at(host, 8000), "the server")
		}
		s.expect(t, at(s.web.Status.PodIP, lab.PodPort), "web")
		s.expect(t, s.lab.Hub.Address(8000), "direct to")
		contains(t, s.explain(t, "10.43.7.7:443").OK(t), "route: direct")
	})
	t.Run("status names each", func(t *testing.T) {
		s.Host.Postern(t, "status").Fails(t, "liar", "address 127.0.0.1 is refused", "name localhost is refused", "pod CIDR 0.0.0.0/0 is refused",
			"address "+s.web.Status.PodIP+" is refused", "address "+s.Host.IP.String()+" is refused", "address 10.43.7.7 is refused")
	})
	t.Run("no claim attracts a webhook given by URL", func(t *testing.T) {
		for _, host := range []string{outside.IP.String(), "login.example.com"} {
			s.expect(t, at(host, 8000), "agent liar refused")
			page, err := traffic.Route{Socket: strings.TrimSuffix(s.EgressSocket(), ".sock") + "-cp.sock", Target: at(host, 8000)}.Get()
			must(t, err)
			contains(t, page, "direct to outside")
			contains(t, s.explain(t, at(host, 8000), "--caller=controlplane").OK(t), "route: direct")
		}
		s.Apply(t, strings.Replace(webhook, "{service: {namespace: default, name: hook}}", `{url: "https://login.example.com:8000"}`, 1))
		lab.Eventually(t, "the API server speaks TLS to the real host", func() error {
			return lacks(s.Kubectl(t, "create", "configmap", "guarded", "--dry-run=server").Stderr, "HTTP response to HTTPS client")
		})
	})
	t.Run("a pod's status opens no port of its node", func(t *testing.T) {
		s.witness(t, s.b, 2222)
		pod := s.addPod(t, s.b, "greedy")
		pod.Status.PodIP, pod.Status.PodIPs = s.b.IP.String(), []corev1.PodIP{{IP: s.b.IP.String()}}
		s.setStatus(t, pod)
		s.agentB.WaitLog(t, "Tunnel authorizer adding Pod IP "+s.b.IP.String())
		s.expect(t, s.b.Address(2222), "403", "agent b refused")
	})
	t.Run("a shop with the server's address is still reached", func(t *testing.T) {
		shop := s.lab.Host(t, "shop")
		shop.CutOff(t, s.Host)
		kubelet(t, shop)
		s.join(t, shop, func(n *corev1.Node) { n.Status.Addresses[0].Address = s.Host.IP.String() })
		s.WaitKubectl(t, "kubelet of shop", "get", "--raw", "/api/v1/nodes/shop/proxy/")
	})
	t.Run("status names a webhook behind a headless Service", func(t *testing.T) {
		headless := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "hook"}, Spec: corev1.ServiceSpec{ClusterIP: "None", Ports: []corev1.ServicePort{{Port: 443}}}}
		_, err := s.Client(t).CoreV1().Services("default").Create(t.Context(), headless, metav1.CreateOptions{})
		must(t, err)
		s.Apply(t, webhook)
		lab.Eventually(t, "the API server's refusal", func() error {
			return lacks(s.Kubectl(t, "create", "configmap", "guarded", "--dry-run=server").Stderr, `ClusterIP "None"`)
		})
		s.Host.Postern(t, "status").Fails(t, "hook.example.com", "default/hook is headless", "enable-aggregator-routing")
	})
	t.Run("connections close ends a chosen stream", func(t *testing.T) {
		open := func(h *lab.Host, ip string) *net.UnixConn {
			go traffic.Serve(h.Listen(t, at(ip, 7000)))
			stream, err := traffic.Route{Socket: s.EgressSocket(), Target: at(ip, 7000)}.Open(traffic.Echo)
			must(t, err)
			t.Cleanup(func() { _ = stream.Close() })
			return stream
		}
		onA, onB, direct := open(s.a, s.web.Status.PodIP), open(s.b, s.addPod(t, s.b, "other").Status.PodIP), open(s.lab.Hub, s.lab.Hub.IP.String())
		s.Host.Postern(t, "connections", "close").Fails(t, "say which")
		s.Host.Postern(t, "connections", "close", "--node=").Fails(t, "empty")
		contains(t, s.Host.Postern(t, "connections", "close", "--node=a").OK(t), "Closed 1", "pod/default/web")
		contains(t, s.Host.Postern(t, "connections", "close", "--target="+s.lab.Hub.Address(7000)).OK(t), "Closed 1")
		if traffic.Ping(onA, []byte("hello")) == nil || traffic.Ping(direct, []byte("hello")) == nil {
			t.Error("a closed stream still carries bytes")
		}
		must(t, traffic.Ping(onB, []byte("hello")))
	})
}
