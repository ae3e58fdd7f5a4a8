//go:build linux

package routing_test

import (
	"fmt"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/integration/lab"
)

func TestServerThatIsANode(t *testing.T) {
	t.Parallel()
	c := startCluster(t, "egress-selector-mode: pod", "--disable-kubelet", dualStackPods, dualStackServices, anyKubelet,
		"--kube-apiserver-arg=kubelet-preferred-address-types=Hostname,InternalIP")
	t.Run("dials itself directly in every mode", c.ownNodeIsDirect)
	c.reload(t, "egress-selector-mode: pod")
	t.Run("falls back for pods but never for a kubelet", c.fallsBack)
	t.Run("tells nodes that share an IP apart by name", c.sharedIPRoutesByName)
}

func (c cluster) ownNodeIsDirect(t *testing.T) {
	own := c.Host
	c.StandInNode(t, own, dualStack(own, "fd42:0:0:1::/64"))
	for _, port := range []string{":10250", ":8000"} {
		own.Serve(t, port, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "here") }))
	}
	pod := c.addPod(t, own, "local", withIPs(inPodCIDR(own, 5), "fd42:0:0:1::5"))
	service := c.StandInService(t, "local", 80, 8000, pod).Spec.ClusterIP
	c.awaitRoute(t, "default/local", "1 of 1")
	targets := []string{"server:10250", at(pod.Status.PodIP, 8000), at("fd42:0:0:1::5", 8000), at(service, 80), at(inPodCIDR(own, 99), 8000), at("fd42:0:0:1::99", 8000)}
	for _, ip := range []string{service, inPodCIDR(own, 99), "fd42:0:0:1::99"} {
		own.AddAddress(t, ip)
	}
	own.Serve(t, at(service, 80), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "here") }))
	table := []row{{cells{"here", "here", "here", "here"}, "the server's own node", append(append(targets, both(own, 10250)...), both(own, 8000)...)}}
	for _, mode := range []string{"pod", "cluster", "agent", "disabled"} {
		c.reload(t, "egress-selector-mode: "+mode)
		c.checkTable(t, mode, table)
	}
	// A witness cannot tell the server from its own agent.
	if lines := c.Log().Lines("via Session"); len(lines) > 0 || len(c.Log().Lines("dialing", "directly")) < 4*len(table[0].targets) {
		t.Errorf("not every dial was direct: %q", lines)
	}
}

func (c cluster) fallsBack(t *testing.T) {
	const fallbacks = "postern_egress_fallbacks_total"
	edge, bare := c.lab.Host(t, "edge"), c.lab.Host(t, "bare")
	agent := c.join(t, edge)
	c.StandInNode(t, bare)
	address := map[*lab.Host]string{}
	for _, h := range []*lab.Host{edge, bare} {
		c.Host.AddRoute(t, h.PodCIDR(), h)
		c.witness(t, h, 10250, 8000)
		address[h] = at(c.addPod(t, h, "on-"+h.Name).Status.PodIP, 8000)
	}
	c.awaitLabel(t, "edge", "true")
	c.expect(t, address[edge], "tunnel to edge")
	c.expect(t, address[bare], "direct to bare")
	c.expect(t, edge.Address(8000), "403", "agent edge refused")
	if n := c.metric(t, fallbacks); n != 0 {
		t.Errorf("%v fallbacks while the tunnel works", n)
	}

	agent.Stop(t)
	c.awaitRoute(t, "default/on-edge", "absent")
	c.expect(t, address[edge], "direct to edge")
	c.WaitLog(t, "level=WARN", "falling back to a direct dial", address[edge], "no agent is connected for node edge")
	contains(t, c.explain(t, address[edge]).OK(t), "direct (fallback)", "edge: not connected")
	if n := c.metric(t, fallbacks); n != 1 {
		t.Errorf("counted %v fallbacks, want 1", n)
	}
	c.expect(t, edge.Address(10250), "502", "no agent is connected for node edge")
}

// twins are two cut-off nodes at sites that use the same addresses.
func (c cluster) twins(t *testing.T, shared string) {
	t.Helper()
	for _, name := range []string{"east", "west"} {
		h := c.lab.Host(t, name)
		h.CutOff(t, c.Host)
		h.AddAddress(t, shared)
		c.join(t, h, func(n *corev1.Node) { n.Status.Addresses[0].Address = shared })
		kubelet(t, h)
		c.addPod(t, h, "in-"+name)
	}
}

func (c cluster) sharedIPRoutesByName(t *testing.T) {
	c.twins(t, "192.168.1.10")
	for _, name := range []string{"east", "west"} {
		c.WaitKubectl(t, "kubelet of "+name, "logs", "in-"+name)
		contains(t, c.explain(t, "node/"+name, "--dial").OK(t), "tunnel to "+name)
	}
	c.expect(t, "192.168.1.10:10250", "502", "ambiguous")
}
