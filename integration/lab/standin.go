//go:build linux

package lab

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/util/retry"
)

// PodPort is where a stand-in pod answers.
const PodPort = 8080

// PodCIDR is the pod CIDR of the host's stand-in Node: 10.42.11.0/24 for the host at 192.0.2.11.
func (h *Host) PodCIDR() string { return fmt.Sprintf("10.42.%d.0/24", h.id) }

// StandInNode registers the host as a ready Node, as its kubelet would. The edits may change status too.
// Nothing renews it, so a controller manager, if one runs, marks it and its pods not ready within a minute.
func (c *Cluster) StandInNode(t T, h *Host, edits ...func(*corev1.Node)) *corev1.Node {
	t.Helper()
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: h.Name, Labels: map[string]string{corev1.LabelHostname: h.Name}},
		Spec:       corev1.NodeSpec{PodCIDRs: []string{h.PodCIDR()}},
		Status: corev1.NodeStatus{
			Addresses: []corev1.NodeAddress{
				{Type: corev1.NodeInternalIP, Address: h.IP.String()},
				{Type: corev1.NodeHostName, Address: h.Name},
			},
			DaemonEndpoints: corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: 10250}},
			Conditions:      []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: metav1.Now()}},
		},
	}
	for _, edit := range edits {
		edit(node)
	}
	if len(node.Spec.PodCIDRs) > 0 {
		node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
	}
	node, err := c.Client(t).CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	must(t, "creating node "+h.Name, err)
	return node
}

// StandInPod is [Cluster.CreatePod], with a web server on [PodPort] of each of
// its addresses, which answers every request with the pod's name.
func (c *Cluster) StandInPod(t T, h *Host, name string, edits ...func(*corev1.Pod)) *corev1.Pod {
	t.Helper()
	pod := c.CreatePod(t, h, name, edits...)
	for _, ip := range pod.Status.PodIPs {
		h.Serve(t, net.JoinHostPort(ip.IP, strconv.Itoa(PodPort)), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, name+"\n")
		}))
	}
	return pod
}

// CreatePod records a running, ready Pod on the host, with the label app=name, and gives the host its addresses.
// By default it is in the namespace default and has the next address of [Host.PodCIDR]; the edits may set Status.PodIPs.
func (c *Cluster) CreatePod(t T, h *Host, name string, edits ...func(*corev1.Pod)) *corev1.Pod {
	t.Helper()
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: metav1.NamespaceDefault, Labels: map[string]string{"app": name}},
		Spec: corev1.PodSpec{
			NodeName:                      h.Name,
			Containers:                    []corev1.Container{{Name: "main", Image: "stand-in"}},
			TerminationGracePeriodSeconds: new(int64(0)), // no kubelet would confirm a deletion
		},
		Status: corev1.PodStatus{
			Phase:      corev1.PodRunning,
			HostIP:     h.IP.String(),
			Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
		},
	}
	for _, edit := range edits {
		edit(pod)
	}
	status := pod.Status
	h.addressPod(t, &status, pod.Spec.HostNetwork)

	core := c.Client(t).CoreV1()
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}
	if _, err := core.ServiceAccounts(pod.Namespace).Create(t.Context(), account, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		must(t, "creating the default service account", err)
	}
	pods := core.Pods(pod.Namespace)
	_, err := pods.Create(t.Context(), pod, metav1.CreateOptions{})
	must(t, "creating pod "+name, err)
	must(t, "setting the status of pod "+name, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		if pod, err = pods.Get(t.Context(), name, metav1.GetOptions{}); err != nil {
			return err
		}
		status.QOSClass = pod.Status.QOSClass
		pod.Status = status
		pod, err = pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
		return err
	}))
	return pod
}

func (h *Host) addressPod(t T, status *corev1.PodStatus, hostNetwork bool) {
	t.Helper()
	switch {
	case len(status.PodIPs) > 0:
	case status.PodIP != "":
		status.PodIPs = []corev1.PodIP{{IP: status.PodIP}}
	case hostNetwork:
		status.PodIPs = []corev1.PodIP{{IP: h.IP.String()}}
	default:
		h.mu.Lock()
		h.pods++
		status.PodIPs = []corev1.PodIP{{IP: fmt.Sprintf("10.42.%d.%d", h.id, h.pods+1)}}
		h.mu.Unlock()
	}
	status.PodIP = status.PodIPs[0].IP
	if hostNetwork {
		return
	}
	for _, ip := range status.PodIPs {
		h.AddAddress(t, ip.IP)
	}
}

// StandInService makes a Service whose port leads to targetPort of the pods, with
// the EndpointSlice that a controller manager would write. It takes the first pod's namespace and IP family.
func (c *Cluster) StandInService(t T, name string, port, targetPort int32, pods ...*corev1.Pod) *corev1.Service {
	t.Helper()
	namespace, family := metav1.NamespaceDefault, corev1.IPv4Protocol
	if len(pods) > 0 {
		namespace = pods[0].Namespace
		if parseAddr(t, pods[0].Status.PodIP).Is6() {
			family = corev1.IPv6Protocol
		}
	}
	client := c.Client(t)
	service, err := client.CoreV1().Services(namespace).Create(t.Context(), &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.ServiceSpec{
			IPFamilies: []corev1.IPFamily{family},
			Ports:      []corev1.ServicePort{{Port: port, TargetPort: intstr.FromInt32(targetPort)}},
		},
	}, metav1.CreateOptions{})
	must(t, "creating service "+name, err)

	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}},
		AddressType: discoveryv1.AddressType(family),
		Ports:       []discoveryv1.EndpointPort{{Port: &targetPort}},
	}
	// Older API servers read Endpoints for services/proxy.
	subset := corev1.EndpointSubset{Ports: []corev1.EndpointPort{{Port: targetPort}}} //nolint:staticcheck // see above
	for _, pod := range pods {
		ref := &corev1.ObjectReference{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{pod.Status.PodIP}, NodeName: &pod.Spec.NodeName, TargetRef: ref,
			Conditions: discoveryv1.EndpointConditions{Ready: new(true)},
		})
		subset.Addresses = append(subset.Addresses, corev1.EndpointAddress{IP: pod.Status.PodIP, NodeName: &pod.Spec.NodeName, TargetRef: ref})
	}
	_, err = client.DiscoveryV1().EndpointSlices(namespace).Create(t.Context(), slice, metav1.CreateOptions{})
	must(t, "creating the endpoint slice of "+name, err)
	if len(pods) > 0 {
		_, err = client.CoreV1().Endpoints(namespace).Create(t.Context(), &corev1.Endpoints{ //nolint:staticcheck // see above
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelSkipMirror: "true"}},
			Subsets:    []corev1.EndpointSubset{subset}, //nolint:staticcheck // see above
		}, metav1.CreateOptions{})
		must(t, "creating the endpoints of "+name, err)
	}
	return service
}
