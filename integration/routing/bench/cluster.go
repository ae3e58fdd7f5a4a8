//go:build linux

package main

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"
)

const (
	podsPerNode    = 30
	podsPerService = 15
	churnPerSecond = 1000
)

// madeCluster makes each object as it is sent, so the heap holds only what the informers keep.
type madeCluster struct {
	nodes    int
	churning atomic.Bool
	replaced atomic.Int64
}

func (c *madeCluster) pods() int     { return c.nodes * podsPerNode }
func (c *madeCluster) services() int { return c.pods() / podsPerService }

func (c *madeCluster) client() kubernetes.Interface {
	client := fake.NewSimpleClientset()
	client.PrependWatchReactor("nodes", stream(c.nodes, madeNode, nil))
	client.PrependWatchReactor("pods", stream(c.pods(), madePod, c.churn))
	client.PrependWatchReactor("services", stream(c.services(), madeService, nil))
	client.PrependWatchReactor("endpointslices", stream(c.services(), madeSlice, nil))
	// The wrapper hides that the fake cannot stream a first list, as these reactors can.
	return struct{ kubernetes.Interface }{client}
}

func (c *madeCluster) churn(send func(watch.EventType, *corev1.Pod) bool) {
	for !c.churning.Load() {
		time.Sleep(time.Millisecond)
	}
	random, began := rand.New(rand.NewPCG(2, 2)), time.Now()
	for {
		time.Sleep(time.Until(began.Add(time.Duration(c.replaced.Add(1)) * time.Second / churnPerSecond)))
		if p := madePod(random.IntN(c.pods())); !send(watch.Deleted, p) || !send(watch.Added, p) {
			return
		}
	}
}

type protobufObject[T any] interface {
	*T
	runtime.Object
	metav1.Object
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
}

func stream[T any, P protobufObject[T]](count int, made func(int) P, then func(func(watch.EventType, P) bool)) k8stesting.WatchReactionFunc {
	return func(k8stesting.Action) (bool, watch.Interface, error) {
		events := make(chan watch.Event, 64)
		w := watch.NewProxyWatcher(events)
		send := func(kind watch.EventType, object P) bool {
			// Decoded objects share no strings with each other.
			decoded := P(new(T))
			if wire, err := object.Marshal(); err != nil || decoded.Unmarshal(wire) != nil {
				panic("a made object does not survive encoding")
			}
			select {
			case events <- watch.Event{Type: kind, Object: decoded}:
				return true
			case <-w.StopChan():
				return false
			}
		}
		go func() {
			for i := range count {
				if !send(watch.Added, made(i)) {
					return
				}
			}
			end := P(new(T))
			end.SetResourceVersion("900000000")
			end.SetAnnotations(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
			if send(watch.Bookmark, end) && then != nil {
				then(send)
			}
		}()
		return true, w, nil
	}
}

func podIP(i int) netip.Addr {
	node := i / podsPerNode
	return netip.AddrFrom4([4]byte{10, byte(node >> 8), byte(node), byte(2 + i%podsPerNode)})
}

func nodeName(i int) string    { return fmt.Sprintf("edge-%04d.site.example.com", i) }
func serviceName(i int) string { return fmt.Sprintf("checkout-api-%05d", i) }
func podName(i int) string {
	return fmt.Sprintf("%s-7d9f8b6c5d-%05d", serviceName(i/podsPerService), i%podsPerService)
}

// madeMeta has ten labels. One is the object's own, as in a StatefulSet, so that no two sets are shared.
func madeMeta(name string, service, i int) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace: fmt.Sprintf("team-%03d", service%500), Name: name, ResourceVersion: strconv.Itoa(100000000 + i),
		UID: types.UID(fmt.Sprintf("%08x-7c1e-4b52-9d3a-5e8f0a6b2c4d", i)),
		Labels: map[string]string{
			"app.kubernetes.io/name": "checkout-api", "app.kubernetes.io/instance": serviceName(service), "app.kubernetes.io/version": "2.14.1",
			"app.kubernetes.io/component": "backend", "app.kubernetes.io/part-of": "shop", "app.kubernetes.io/managed-by": "Helm",
			"helm.sh/chart": "checkout-api-2.14.1", "controller-revision-hash": "7d9f8b6c5d", "tier": "production", "statefulset.kubernetes.io/pod-name": name,
		},
		Annotations:   map[string]string{"example.com/note": strings.Repeat("n", 300)},
		ManagedFields: []metav1.ManagedFieldsEntry{{Manager: "kubelet", FieldsType: "FieldsV1", APIVersion: strings.Repeat("f", 2000)}},
	}
}

func madeNode(i int) *corev1.Node {
	n := &corev1.Node{ObjectMeta: madeMeta(nodeName(i), i, i), Spec: corev1.NodeSpec{PodCIDRs: []string{fmt.Sprintf("10.%d.%d.0/24", i>>8, i&255)}}}
	n.Status.Addresses = []corev1.NodeAddress{
		{Type: corev1.NodeInternalIP, Address: fmt.Sprintf("172.16.%d.%d", i>>8, i&255)},
		{Type: corev1.NodeHostName, Address: nodeName(i)},
	}
	n.Namespace = ""
	for _, kind := range []corev1.NodeConditionType{corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure} {
		n.Status.Conditions = append(n.Status.Conditions, corev1.NodeCondition{Type: kind, Status: corev1.ConditionTrue, Reason: "KubeletHasSufficientMemory", Message: "kubelet has sufficient memory available"})
	}
	for image := range 30 {
		n.Status.Images = append(n.Status.Images, corev1.ContainerImage{Names: []string{fmt.Sprintf("registry.example.com/shop/image@sha256:%064d", image)}})
	}
	return n
}

func madePod(i int) *corev1.Pod {
	ip := podIP(i).String()
	return &corev1.Pod{
		ObjectMeta: madeMeta(podName(i), i/podsPerService, i),
		Spec: corev1.PodSpec{NodeName: nodeName(i / podsPerNode), ServiceAccountName: "checkout-api", Containers: []corev1.Container{
			{Name: "api", Image: "registry.example.com/shop/checkout-api:2.14.1", Ports: []corev1.ContainerPort{{ContainerPort: 8443}}},
		}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: ip, PodIPs: []corev1.PodIP{{IP: ip}}},
	}
}

func madeService(i int) *corev1.Service {
	return &corev1.Service{ObjectMeta: madeMeta(serviceName(i), i, i), Spec: corev1.ServiceSpec{
		ClusterIP: fmt.Sprintf("172.20.%d.%d", i>>8, i&255), Ports: []corev1.ServicePort{{Name: "https", Port: 443}},
	}}
}

func madeSlice(i int) *discoveryv1.EndpointSlice {
	s := &discoveryv1.EndpointSlice{ObjectMeta: madeMeta(serviceName(i)+"-x7k2p", i, i), Ports: []discoveryv1.EndpointPort{{Name: new("https"), Port: new(int32(8443))}}}
	s.Labels[discoveryv1.LabelServiceName] = serviceName(i)
	for p := i * podsPerService; p < (i+1)*podsPerService; p++ {
		s.Endpoints = append(s.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{podIP(p).String()}, NodeName: new(nodeName(p / podsPerNode)),
			TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: s.Namespace, Name: podName(p)},
		})
	}
	return s
}
