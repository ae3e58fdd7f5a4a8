//go:build linux

package routing_test

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/integration/lab"
)

const (
	dualStackPods     = "--cluster-cidr=10.42.0.0/16,fd42::/56"
	dualStackServices = "--service-cidr=10.43.0.0/16,fd43::/112"
)

// cells has what a destination gives in each mode.
type cells struct{ disabled, agent, pod, cluster string }

func (c cells) in(mode string) string {
	return map[string]string{"disabled": c.disabled, "agent": c.agent, "pod": c.pod, "cluster": c.cluster}[mode]
}

type row struct {
	cells

	name    string
	targets []string
}

// checkTable runs all cells at once, since some wait for the index.
func (c cluster) checkTable(t *testing.T, mode string, table []row) {
	t.Helper()
	var all sync.WaitGroup
	for _, r := range table {
		for _, target := range r.targets {
			all.Go(func() {
				if err := c.gives(target, r.in(mode)); err != nil {
					t.Errorf("%s: %v", r.name, err)
				}
			})
		}
	}
	all.Wait()
}

func (c cluster) awaitLabel(t *testing.T, node, want string) {
	t.Helper()
	nodes := c.Client(t).CoreV1().Nodes()
	lab.Eventually(t, fmt.Sprintf("the egress label of %s is %q", node, want), func() error {
		n, err := nodes.Get(t.Context(), node, metav1.GetOptions{})
		if err == nil && n.Labels[egressLabel] != want {
			err = fmt.Errorf("the labels are %v", n.Labels)
		}
		return err
	})
}

// dualStack gives a node its IPv6 address and an IPv6 pod CIDR.
func dualStack(h *lab.Host, podCIDR string) func(*corev1.Node) {
	return func(n *corev1.Node) {
		withAddress(corev1.NodeInternalIP, h.IP6.String())(n)
		n.Spec.PodCIDRs = append(n.Spec.PodCIDRs, podCIDR)
	}
}

func inPodCIDR(h *lab.Host, last byte) string {
	ip := netip.MustParsePrefix(h.PodCIDR()).Addr().As4()
	ip[3] = last
	return netip.AddrFrom4(ip).String()
}

func both(h *lab.Host, port int) []string {
	return []string{at(h.IP.String(), port), at(h.IP6.String(), port)}
}

// routingTable builds what the table needs. The server has a route to all of
// it, so that a connection succeeds either way, and the witness says which.
func (c cluster) routingTable(t *testing.T, edge *lab.Host) []row {
	t.Helper()
	const port = 8000
	c.join(t, edge, dualStack(edge, "fd42:0:0:1::/64"), withAddress(corev1.NodeExternalDNS, "edge.example.com"))
	c.witness(t, edge, 10250, port, 9100, 9200)
	pod := c.CreatePod(t, edge, "both", withIPs(inPodCIDR(edge, 5), "fd42:0:0:1::5"), func(p *corev1.Pod) {
		p.Spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: port, HostPort: 9200}}
	})
	six := c.CreatePod(t, edge, "six", withIPs("fd42:0:0:1::6"))
	c.CreatePod(t, edge, "exporter", onHostNetwork(9100))
	services := []string{c.StandInService(t, "four", 80, port, pod).Spec.ClusterIP, c.StandInService(t, "six", 80, port, six).Spec.ClusterIP}
	unknown := []string{inPodCIDR(edge, 99), "fd42:0:0:1::99", "10.42.200.1", "fd42:0:0:99::1"}
	for _, ip := range unknown {
		edge.AddAddress(t, ip)
	}

	bare := c.lab.Host(t, "bare")
	c.StandInNode(t, bare, dualStack(bare, "fd42:0:0:2::/64"))
	c.witness(t, bare, 10250, port)
	c.CreatePod(t, bare, "lonely", withIPs(inPodCIDR(bare, 5), "fd42:0:0:2::5"))

	// The hub has the ClusterIPs, so only a dial of one as given ends there.
	hub := c.lab.Hub
	c.witness(t, hub, 80)
	c.lab.Resolve(t, "outside.example", hub.IP)
	for _, ip := range services {
		hub.AddAddress(t, ip)
	}
	for cidr, via := range map[string]*lab.Host{"10.42.0.0/16": edge, "fd42::/56": edge, bare.PodCIDR(): bare, "fd42:0:0:2::/64": bare} {
		c.Host.AddRoute(t, cidr, via)
	}
	c.awaitRoute(t, "default/lonely")
	c.awaitRoute(t, "default/four", "1 of 1")
	c.awaitRoute(t, "default/six", "1 of 1")

	const direct, tunnel, noPod, noAgent = "direct to edge", "tunnel to edge", "502 Bad Gateway: policy builtin/pod has no route", "502 Bad Gateway: no agent is connected for node bare"
	return []row{
		{cells{direct, tunnel, tunnel, tunnel}, "a kubelet", append(both(edge, 10250), "edge:10250", "edge.example.com:10250")},
		{cells{direct, direct, tunnel, tunnel}, "a pod", []string{at(pod.Status.PodIP, port), at("fd42:0:0:1::5", port), at("::ffff:"+pod.Status.PodIP, port)}},
		{cells{direct, direct, tunnel, tunnel}, "a hostNetwork port", append(both(edge, 9100), "edge:9100")},
		{cells{direct, direct, tunnel, tunnel}, "a hostPort", both(edge, 9200)},
		{cells{"direct to hub", direct, tunnel, tunnel}, "a Service", []string{at(services[0], 80), at(services[1], 80)}},
		{cells{direct, direct, noPod, tunnel}, "no known pod's, in a node's CIDR", []string{at(unknown[0], port), at(unknown[1], port)}},
		{cells{direct, direct, noPod, tunnel}, "no known pod's, in no node's CIDR", []string{at(unknown[2], port), at(unknown[3], port)}},
		{cells{"direct to bare", noAgent, noAgent, noAgent}, "a kubelet with no agent", both(bare, 10250)},
		{cells{"direct to bare", "direct to bare", noAgent, noAgent}, "a pod with no agent", []string{at(inPodCIDR(bare, 5), port), at("fd42:0:0:2::5", port)}},
		{cells{"direct to hub", "direct to hub", "direct to hub", "direct to hub"}, "anything else", append(both(hub, 80), "outside.example:80")},
	}
}

func TestEachModeRoutesAsTheTableSays(t *testing.T) {
	t.Parallel()
	c := startCluster(t, "", "--disable-agent", dualStackPods, dualStackServices)
	edge := c.lab.Host(t, "edge")
	table := c.routingTable(t, edge)

	remote := c.lab.Host(t, "remote")
	remote.CutOff(t)
	c.Host.AddRoute(t, remote.PodCIDR(), c.lab.Hub) // which leads nowhere
	c.join(t, remote)
	web := c.CreatePod(t, remote, "web")
	c.witness(t, remote, lab.PodPort)
	c.StandInService(t, "web", 80, lab.PodPort, web)
	address := at(web.Status.PodIP, lab.PodPort)
	c.WaitLog(t, "Tunnel server egress proxy updating Node remote IP "+remote.IP.String()+"/32")
	c.WaitLog(t, "Tunnel server egress proxy updating Node remote Pod IP "+web.Status.PodIP+"/32")

	log := c.Log()
	// The label must come and go, so the modes that have it alternate with those that do not.
	for i, mode := range []string{"agent", "pod", "disabled", "cluster"} {
		if i > 0 {
			log = c.reload(t, "egress-selector-mode: "+mode)
		}
		tunnelsPods := mode == "pod" || mode == "cluster"
		t.Run(mode, func(t *testing.T) {
			log.Wait(t, "level=INFO", "Tunnel server egress proxy mode: "+mode)
			t.Run("the egress label follows", func(t *testing.T) {
				want := map[bool]string{true: "true"}[tunnelsPods]
				c.awaitLabel(t, "edge", want)
				c.awaitLabel(t, "remote", want)
				c.awaitLabel(t, "bare", "")
			})
			t.Run("kubectl reaches a cut-off pod only by tunnel", func(t *testing.T) {
				for _, request := range [][]string{proxy("pods", "web", lab.PodPort), proxy("services", "web", 80)} {
					log := c.Log().FromNow()
					if tunnelsPods {
						c.WaitKubectl(t, "tunnel to remote", request...)
						log.Wait(t, "Tunnel server egress proxy dialing "+address+" via Session to remote")
					} else {
						c.Kubectl(t, request...).Fails(t, "directly", "set egress-selector-mode to pod or cluster")
						log.Wait(t, "Tunnel server egress proxy dialing "+address+" directly")
					}
					log.Wait(t, "Tunnel server handing HTTP/1.1 CONNECT request for //"+address+" from ")
				}
			})
			t.Run("every cell", func(t *testing.T) {
				// The agent hears of a new mode a moment after the server.
				lab.Eventually(t, "edge follows the mode", func() error { return c.gives(table[1].targets[0], table[1].in(mode)) })
				c.checkTable(t, mode, table)
			})
		})
	}

	t.Run("a stale label changes nothing in agent mode", func(t *testing.T) {
		c.Apply(t, keepLabel)
		lab.Eventually(t, "the label cannot be removed", func() error {
			return lacks(c.Kubectl(t, "label", "node", "edge", egressLabel+"-", "--dry-run=server").Stderr, "keep-label")
		})
		c.reload(t, "egress-selector-mode: agent").Wait(t, "Cannot set a Node's egress label")
		c.awaitLabel(t, "edge", "true")
		c.checkTable(t, "agent", table)
		if page := c.Kubectl(t, proxy("pods", "exporter", 9100)...).OK(t); strings.TrimSpace(page) != "direct to edge" {
			t.Errorf("the hostNetwork pod answers %q", page)
		}
	})
}

const keepLabel = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: keep-label}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}]
  validations: [{expression: "'` + egressLabel + `' in object.metadata.labels"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: keep-label}
spec: {policyName: keep-label, validationActions: [Deny]}
`
