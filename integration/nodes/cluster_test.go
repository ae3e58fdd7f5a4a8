//go:build linux

// Package nodes_test runs real kubelets and real pods.
package nodes_test

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/integration/lab"
)

const workloadImage = "lab.test/workload:1"

var workload = lab.GoProgram(".", "./integration/workload")

func TestMain(m *testing.M) { lab.Main(m, lab.NodeTools, lab.Release, workload) }

var dualStack = []string{"--cluster-cidr=10.42.0.0/16,fd00:42::/56", "--service-cidr=10.43.0.0/16,fd00:43::/112"}

// A cluster is a lab with one server.
type cluster struct {
	*lab.Server
	lab *lab.Lab
	api kubernetes.Interface
}

func newCluster(t *testing.T, l *lab.Lab, server *lab.Server) *cluster {
	t.Helper()
	return &cluster{Server: server, lab: l, api: server.Client(t)}
}

func nodeHost(t *testing.T, l *lab.Lab, name string) *lab.Host {
	t.Helper()
	h := l.NodeHost(t, name)
	h.AddImage(t, workloadImage, workload.Path(t))
	return h
}

// waitNode returns the Node once check accepts it.
func (c *cluster) waitNode(t *testing.T, name string, check func(*corev1.Node) error) (node *corev1.Node) {
	t.Helper()
	lab.Eventually(t, "node "+name, func() (err error) {
		if node, err = c.api.CoreV1().Nodes().Get(t.Context(), name, metav1.GetOptions{}); err != nil {
			return err
		}
		return check(node)
	})
	return node
}

func takesPods(node *corev1.Node) error {
	for _, taint := range node.Spec.Taints {
		if taint.Effect != corev1.TaintEffectPreferNoSchedule {
			return fmt.Errorf("it has the taint %s, and the conditions %v", taint.Key, node.Status.Conditions)
		}
	}
	return nil
}

// waitPods returns the ready pods that a label selects, once there are exactly count.
func (c *cluster) waitPods(t *testing.T, selector string, count int) (ready []corev1.Pod) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("%d ready pods with %s", count, selector), func() error {
		list, err := c.api.CoreV1().Pods("").List(t.Context(), metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return err
		}
		ready = nil
		var others []string
		for _, pod := range list.Items {
			if isReady(&pod) {
				ready = append(ready, pod)
			} else {
				others = append(others, fmt.Sprint(pod.Name, pod.Status.Conditions, pod.Status.ContainerStatuses))
			}
		}
		if len(ready) != count {
			return fmt.Errorf("%d are ready, and these are not: %v", len(ready), others)
		}
		return nil
	})
	return ready
}

func isReady(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (c *cluster) waitPod(t *testing.T, app string) corev1.Pod {
	t.Helper()
	return c.waitPods(t, "app="+app, 1)[0]
}

// podSpec is a pod that runs the workload, in flow style. Both arguments add fields, each with a comma after it.
func podSpec(pod, container string) string {
	return fmt.Sprintf(`{%s terminationGracePeriodSeconds: 1, containers: [{%s name: main, image: %q,
    env: [{name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]}]}`, pod, container, workloadImage)
}

func podManifest(name, spec string) string {
	return fmt.Sprintf("---\napiVersion: v1\nkind: Pod\nmetadata: {name: %s, labels: {app: %[1]s}}\nspec: %s\n", name, spec)
}

func podOn(node, name string) string { return podManifest(name, podSpec("nodeName: "+node+",", "")) }

func deploymentManifest(name string, replicas int, spec string) string {
	return fmt.Sprintf(`---
apiVersion: apps/v1
kind: Deployment
metadata: {name: %s}
spec:
  replicas: %d
  selector: {matchLabels: {app: %[1]s}}
  template:
    metadata: {labels: {app: %[1]s}}
    spec: %[3]s
`, name, replicas, spec)
}

func serviceManifest(name, fields string) string {
	return fmt.Sprintf("---\napiVersion: v1\nkind: Service\nmetadata: {name: %s}\nspec: {selector: {app: %[1]s}, %s}\n", name, fields)
}

// waitExec repeats a shell command in a pod until it prints want.
func (c *cluster) waitExec(t *testing.T, pod, want, command string) string {
	t.Helper()
	return c.WaitKubectl(t, want, "exec", pod, "--", "sh", "-c", command)
}

// waitGet repeats a request from a host until the answer is one of want.
func waitGet(t *testing.T, from *lab.Host, url string, want ...string) {
	t.Helper()
	lab.Eventually(t, url+" from "+from.Name, func() error {
		got, err := from.Get(url)
		if err == nil && !slices.Contains(want, strings.TrimSpace(got)) {
			return fmt.Errorf("it answers %q, not one of %q", got, want)
		}
		return err
	})
}

func names(pods []corev1.Pod) []string {
	var all []string
	for _, pod := range pods {
		all = append(all, pod.Name)
	}
	return all
}

// checkPodsReachEachOther covers each family: full-sized packets arrive, and with the sender's own address.
func (c *cluster) checkPodsReachEachOther(t *testing.T, from, to corev1.Pod) {
	t.Helper()
	if from.Spec.NodeName == to.Spec.NodeName || len(to.Status.PodIPs) != 2 {
		t.Fatalf("want dual-stack pods on two nodes, have %v on %s and %v on %s", from.Status.PodIPs, from.Spec.NodeName, to.Status.PodIPs, to.Spec.NodeName)
	}
	for i, ip := range to.Status.PodIPs {
		base := podURL(ip.IP)
		c.waitExec(t, from.Name, from.Status.PodIPs[i].IP+"\n1048576",
			fmt.Sprintf("timeout 20 wget -qO- %s/client && timeout 20 wget -qO- %[1]s/megabyte | wc -c", base))
	}
}

func podURL(ip string) string { return "http://" + net.JoinHostPort(ip, "8080") }
