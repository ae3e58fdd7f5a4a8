//go:build linux

package nodes_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/integration/lab"
)

const egressLabel = "egress.k3s.io/cluster"

// cutOff is an agentless server, and two nodes that drop every connection it opens.
type cutOff struct {
	*cluster
	nodes  []*lab.Host
	agents []*lab.Agent
	tls    extensionTLS
}

func startCutOff(t *testing.T) *cutOff {
	l := lab.New(t)
	host := l.Host(t, "server")
	c := &cutOff{nodes: []*lab.Host{nodeHost(t, l, "east"), nodeHost(t, l, "west")}}
	file := host.WriteFile(t, "config.yaml", "egress-selector-mode: pod\n")
	c.cluster = newCluster(t, l, host.StartServer(t, append([]string{"--disable-agent", "--config=" + file}, dualStack...)...))
	for _, h := range c.nodes {
		h.CutOff(t, host)
		c.agents = append(c.agents, h.StartAgent(t, c.Server))
	}
	for _, h := range c.nodes {
		c.waitNode(t, h.Name, takesPods)
	}
	c.tls = c.newExtensionTLS(t)
	return c
}

func (c *cutOff) setMode(t *testing.T, mode string) {
	t.Helper()
	log := c.Log().FromNow()
	c.Host.WriteFile(t, "config.yaml", "egress-selector-mode: "+mode+"\n")
	c.Signal(t, syscall.SIGHUP)
	log.Wait(t, "Tunnel server egress proxy mode: "+mode)
	for _, h := range c.nodes {
		c.waitNode(t, h.Name, func(node *corev1.Node) error {
			if labelled := node.Labels[egressLabel] == "true"; labelled != (mode == "pod" || mode == "cluster") {
				return fmt.Errorf("its labels are %v", node.Labels)
			}
			return nil
		})
	}
}

func TestWorkloadsRunOnCutOffNodes(t *testing.T) {
	t.Parallel()
	c := startCutOff(t)
	east := c.nodes[0]
	c.Apply(t, podOn("east", "web")+serviceManifest("web", "ipFamilyPolicy: RequireDualStack, ports: [{port: 80, targetPort: 8080}]")+
		podManifest("shell", podSpec("nodeName: west,", "command: [sh], stdin: true,"))+
		podManifest("on-host", podSpec("nodeName: east, hostNetwork: true,", `args: ["-listen=:8081"],`))+
		extensionPod("hook", "nodeName: west,")+c.tls.webhook("hook", configMapsLabelled("hook"))+
		deploymentManifest("spread", 4, podSpec("", ""))+
		serviceManifest("spread", "type: NodePort, ports: [{port: 80, targetPort: 8080, nodePort: 30096}]"))
	web, shell := c.waitPod(t, "web"), c.waitPod(t, "shell")
	c.waitPod(t, "on-host")
	c.waitPod(t, "hook")
	c.startOutsideWebhook(t, c.tls)

	t.Run("the server has no way to a kubelet or a pod", func(t *testing.T) {
		for _, address := range []string{east.Address(10250), web.Status.PodIP + ":8080"} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			if conn, err := c.Host.DialContext(ctx, "tcp", address); err == nil {
				_ = conn.Close()
				t.Errorf("the server reaches %s", address)
			}
			cancel()
		}
	})
	t.Run("pods reach each other over vxlan", func(t *testing.T) { c.checkPodsReachEachOther(t, shell, web) })
	t.Run("a node reaches another node's pod", func(t *testing.T) {
		for _, ip := range web.Status.PodIPs {
			waitGet(t, c.nodes[1], podURL(ip.IP), "web")
		}
	})
	t.Run("pods leave with their node's address", func(t *testing.T) {
		for hub, want := range map[netip.Addr]netip.Addr{c.lab.Hub.IP: east.IP, c.lab.Hub.IP6: east.IP6} {
			c.waitExec(t, "web", want.String(), "timeout 20 wget -qO- "+podURL(hub.String())+"/client")
		}
	})
	t.Run("a NodePort answers on every node", func(t *testing.T) {
		pods := names(c.waitPods(t, "app=spread", 4))
		for _, h := range c.nodes {
			for _, pod := range pods {
				waitGet(t, c.lab.Hub, "http://"+h.Address(30096), pod)
			}
		}
	})
	t.Run("cluster DNS", c.checkDNS)
	t.Run("a pod reaches the API through the kubernetes Service", func(t *testing.T) { c.checkAPIFromPod(t, "web") })

	for _, mode := range []string{"cluster", "pod"} {
		t.Run(mode+" mode", func(t *testing.T) {
			c.setMode(t, mode)
			c.checkKubeletStreams(t)
			t.Run("proxies are tunnelled", func(t *testing.T) { c.checkProxiesTunnelled(t, web) })
			t.Run("webhook", func(t *testing.T) { c.checkAdmission(t, "hook", "hook") })
			t.Run("webhook behind an ExternalName", func(t *testing.T) { c.checkAdmission(t, "outside", c.lab.Hub.Name) })
			t.Run("aggregated API", c.checkAggregatedAPI)
			t.Run("host ports", c.checkHostPorts)
		})
	}
	t.Run("agent mode", func(t *testing.T) {
		c.setMode(t, "agent")
		c.checkKubeletStreams(t)
		t.Run("proxies go direct and fail", func(t *testing.T) { c.checkProxiesDirect(t, web) })
		t.Run("a stale label tunnels only the kubelet's port", c.checkStaleLabel)
		t.Run("host ports", c.checkHostPorts)
	})
	t.Run("disabled mode", func(t *testing.T) {
		c.setMode(t, "disabled")
		t.Run("proxies go direct and fail", func(t *testing.T) { c.checkProxiesDirect(t, web) })
		t.Run("host ports", c.checkHostPorts)
	})
}

var webProxies = []string{"/api/v1/namespaces/default/pods/web:8080/proxy/", "/api/v1/namespaces/default/services/web:80/proxy/"}

func (c *cutOff) checkProxiesTunnelled(t *testing.T, web corev1.Pod) {
	c.WaitLog(t, "updating Node east IP "+c.nodes[0].IP.String()+"/32")
	c.WaitLog(t, "updating Node east Pod IP "+web.Status.PodIP+"/32")
	for _, path := range webProxies {
		log := c.Log().FromNow()
		c.WaitKubectl(t, "web", "get", "--raw", path)
		log.Wait(t, "dialing "+web.Status.PodIP+":8080 via Session to east")
	}
}

func (c *cutOff) checkProxiesDirect(t *testing.T, web corev1.Pod) {
	for _, path := range webProxies {
		log := c.Log().FromNow()
		c.Kubectl(t, "get", "--raw", path).Fails(t, web.Status.PodIP)
		log.Wait(t, "dialing "+web.Status.PodIP+":8080 directly")
	}
}

func (c *cutOff) checkStaleLabel(t *testing.T) {
	// The server would take the label off again, so this stops it from changing the Node.
	c.Apply(t, `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: keep-label}
spec:
  matchConstraints:
    resourceRules: [{operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes], resourceNames: [east]}]
  validations: [{expression: "'`+egressLabel+`' in object.metadata.labels"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: keep-label}
spec: {policyName: keep-label, validationActions: [Deny]}
`)
	defer func() { c.Kubectl(t, "delete", "validatingadmissionpolicybinding", "keep-label").OK(t) }()
	label := func(value string) error {
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%s}}}`, egressLabel, value)
		_, err := c.api.CoreV1().Nodes().Patch(t.Context(), "east", types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	}
	lab.Eventually(t, "the label to stick", func() error {
		if err := label(`"true"`); err != nil {
			return err
		}
		if label("null") == nil {
			return errors.New("it can still be removed")
		}
		return nil
	})
	c.waitNode(t, "east", func(node *corev1.Node) error {
		if node.Labels[egressLabel] != "true" {
			return errors.Join(errors.New("it lacks the label"), label(`"true"`))
		}
		return nil
	})

	east, log := c.nodes[0], c.Log().FromNow()
	waitGet(t, c.lab.Hub, "http://"+east.Address(8081), "on-host")
	c.Kubectl(t, "get", "--raw", "/api/v1/namespaces/default/pods/on-host:8081/proxy/").Fails(t, east.Address(8081))
	log.Wait(t, "dialing "+east.Address(8081)+" directly")
	c.Kubectl(t, "exec", "on-host", "--", "true").OK(t)
	log.Wait(t, "dialing "+east.Address(10250)+" via Session to east")
}

func (c *cutOff) checkAggregatedAPI(t *testing.T) {
	c.Apply(t, c.tls.apiService())
	defer func() { c.Kubectl(t, "delete", "apiservice", "v1.lab.test").OK(t) }()
	got := c.WaitKubectl(t, `"from":"hook"`, "get", "--raw", "/apis/lab.test/v1/greetings/hello")
	if !strings.Contains(got, `"to":"system:admin"`) {
		t.Errorf("the API was not told who asks: %s", got)
	}
}

func (c *cutOff) checkHostPorts(t *testing.T) {
	c.Apply(t, deploymentManifest("ported", 6, podSpec("", "ports: [{containerPort: 8080, hostPort: 8080}],")))
	pods := c.waitPods(t, "app=ported", len(c.nodes))
	if pods[0].Spec.NodeName == pods[1].Spec.NodeName {
		t.Errorf("both pods run on %s", pods[0].Spec.NodeName)
	}
	for _, pod := range pods {
		waitGet(t, c.lab.Hub, podURL(pod.Status.HostIP), pod.Name)
	}
	c.Kubectl(t, "delete", "deployment", "ported", "--cascade=foreground").OK(t)
}

func (c *cutOff) checkDNS(t *testing.T) {
	c.waitPods(t, "k8s-app=kube-dns", 1)
	service, err := c.api.CoreV1().Services("default").Get(t.Context(), "web", metav1.GetOptions{})
	if err != nil {
		t.Fatal(err)
	}
	answer := c.waitExec(t, "shell", service.Spec.ClusterIP, "nslookup web.default.svc.cluster.local")
	if !strings.Contains(answer, "10.43.0.10") || !strings.Contains(answer, service.Spec.ClusterIPs[1]) {
		t.Errorf("want the server 10.43.0.10 and the addresses %v in:\n%s", service.Spec.ClusterIPs, answer)
	}
	c.waitExec(t, "shell", "web", "timeout 20 wget -qO- http://web")
	c.waitExec(t, "web", "web", "timeout 20 wget -qO- http://["+service.Spec.ClusterIPs[1]+"]") // its own Service
	c.lab.Resolve(t, "printer.example.com", netip.MustParseAddr("192.0.2.99"))
	c.waitExec(t, "shell", "192.0.2.99", "nslookup -type=a printer.example.com.")
}

func (c *cluster) checkAPIFromPod(t *testing.T, pod string) {
	t.Helper()
	c.WaitKubectl(t, `"APIVersions"`, "exec", pod, "--", "/workload", "-ask-api=/api")
}
