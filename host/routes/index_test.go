package routes

import (
	"bytes"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

var testNetworks = Networks{
	Cluster: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16"), netip.MustParsePrefix("fd42::/48")},
	Service: []netip.Prefix{netip.MustParsePrefix("10.43.0.0/16")},
}

func emptyIndex() *Index { return NewIndex(slog.New(slog.DiscardHandler), testNetworks) }

func meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID("uid-" + name)}
}

// apiNode takes each of its facts as CIDR or TYPE=ADDRESS.
func apiNode(name string, facts ...string) *corev1.Node {
	n := &corev1.Node{ObjectMeta: meta(name)}
	for _, fact := range facts {
		if kind, address, ok := strings.Cut(fact, "="); ok {
			n.Status.Addresses = append(n.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeAddressType(kind), Address: address})
		} else {
			n.Spec.PodCIDRs = append(n.Spec.PodCIDRs, fact)
		}
	}
	return n
}

func pod(name, node, ips string, edits ...func(*corev1.Pod)) *Pod {
	p := &corev1.Pod{ObjectMeta: meta(name), Spec: corev1.PodSpec{NodeName: node}}
	for ip := range strings.FieldsSeq(ips) {
		p.Status.PodIPs = append(p.Status.PodIPs, corev1.PodIP{IP: ip})
	}
	for _, edit := range edits {
		edit(p)
	}
	return PodOf(p)
}

func finished(p *corev1.Pod)    { p.Status.Phase = corev1.PodSucceeded }
func terminating(p *corev1.Pod) { p.DeletionTimestamp = &metav1.Time{} }
func hostNetwork(p *corev1.Pod) { p.Spec.HostNetwork = true }

func createdAt(second int64) func(*corev1.Pod) {
	return func(p *corev1.Pod) { p.CreationTimestamp = metav1.NewTime(time.Unix(second, 0)) }
}

func withPort(port corev1.ContainerPort) func(*corev1.Pod) {
	return func(p *corev1.Pod) {
		p.Spec.Containers = append(p.Spec.Containers, corev1.Container{Ports: []corev1.ContainerPort{port}})
	}
}

func service(name string, ips ...string) *Service {
	return ServiceOf(&corev1.Service{ObjectMeta: meta(name), Spec: corev1.ServiceSpec{ClusterIPs: ips, Ports: []corev1.ServicePort{
		{Name: "https", Port: 443}, {Name: "dns", Port: 53, Protocol: corev1.ProtocolUDP},
	}}})
}

func slice(name, owner string, port int32, endpoints ...discoveryv1.Endpoint) *EndpointSlice {
	s := &discoveryv1.EndpointSlice{ObjectMeta: meta(name), Endpoints: endpoints, Ports: []discoveryv1.EndpointPort{
		{Name: new("metrics"), Port: new(int32(9090))}, {Name: new("https"), Port: &port},
	}}
	s.Labels = map[string]string{discoveryv1.LabelServiceName: owner}
	return EndpointSliceOf(s)
}

func endpoint(ip string, conditions discoveryv1.EndpointConditions) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{Addresses: []string{ip}, Conditions: conditions}
}

func show(m Match) string {
	text := m.Kind.String()
	if m.Node != nil {
		text += " node=" + m.Node.Name
	}
	if m.Pod != nil {
		text += " pod=" + m.Pod.Name
	}
	if m.Service != nil {
		text += " service=" + m.Service.Name
	}
	if m.Rivals != nil {
		text += " rivals=" + NameSome(m.Rivals)
	}
	if m.CIDRNode != nil {
		text += " cidr=" + m.CIDRNode.Name
	} else if m.InClusterCIDR {
		text += " cidr"
	}
	return text
}

// expect takes pairs of a target and what listens there.
func expect(t *testing.T, x *Index, pairs ...string) {
	t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		var m Match
		if at, err := netip.ParseAddrPort(pair[0]); err == nil {
			m = x.Lookup(at)
		} else {
			name, digits, _ := strings.Cut(pair[0], ":")
			m, _ = x.LookupName(name, netip.MustParseAddrPort("0.0.0.0:"+digits).Port())
		}
		if got := show(m); got != pair[1] {
			t.Errorf("%s: got %q, want %q", pair[0], got, pair[1])
		}
	}
}

func twoNodes() *Index {
	x := emptyIndex()
	x.SetNode(NodeOf(apiNode("a", "ExternalIP=203.0.113.1", "InternalIP=192.0.2.1", "InternalIP=2001:db8::1",
		"Hostname=Host-A", "ExternalDNS=a.example.com.", "10.42.1.0/24", "fd42:0:0:1::/64")))
	x.SetNode(NodeOf(apiNode("b", "InternalIP=192.0.2.2", "10.42.2.0/24")))
	return x
}

func TestEachKindOfDestinationIsRecognised(t *testing.T) {
	x := twoNodes()
	x.SetPod(pod("web", "a", "10.42.1.5 fd42:0:0:1::5", withPort(corev1.ContainerPort{ContainerPort: 80, HostPort: 8080})))
	x.SetPod(pod("bound", "a", "10.42.1.6", withPort(corev1.ContainerPort{HostPort: 8081, HostIP: "203.0.113.1"})))
	x.SetPod(pod("udp", "a", "10.42.1.7", withPort(corev1.ContainerPort{HostPort: 8082, Protocol: corev1.ProtocolUDP})))
	x.SetPod(pod("host", "b", "192.0.2.2", hostNetwork, withPort(corev1.ContainerPort{ContainerPort: 9100})))
	x.SetPod(pod("stray", "a", "10.42.2.9"))
	x.SetPod(pod("foreign", "b", "172.16.0.9"))
	x.SetPod(pod("orphan", "gone", "10.42.9.9"))
	x.SetService(service("hook", "10.43.0.7", "fd43::7"))
	x.SetService(service("headless", "None"))
	expect(t, x,
		"192.0.2.1:10250", "kubelet node=a",
		"203.0.113.1:10250", "kubelet node=a",
		"[2001:db8::1]:10250", "kubelet node=a",
		"a:10250", "kubelet node=a",
		"host-a:10250", "kubelet node=a",
		"A.Example.com.:10250", "kubelet node=a",
		"a:22", "node-port node=a",
		"192.0.2.1:8080", "node-port node=a pod=web",
		"192.0.2.1:80", "node-port node=a",
		"203.0.113.1:8081", "node-port node=a pod=bound",
		"192.0.2.1:8081", "node-port node=a",
		"192.0.2.1:8082", "node-port node=a",
		"192.0.2.2:9100", "node-port node=b pod=host",
		"192.0.2.2:10250", "kubelet node=b",
		"10.42.1.5:10250", "pod node=a pod=web cidr=a",
		"[fd42:0:0:1::5]:80", "pod node=a pod=web cidr=a",
		"10.42.2.9:80", "pod node=a pod=stray cidr=b",
		"172.16.0.9:80", "pod node=b pod=foreign",
		"10.42.9.9:80", "pod pod=orphan cidr",
		"10.42.2.200:80", "other cidr=b",
		"[fd42:0:0:7::1]:80", "other cidr",
		"10.43.0.7:443", "service service=hook",
		"[fd43::7]:443", "service service=hook",
		"10.43.0.7:53", "other service=hook",
		"198.51.100.1:443", "other",
		"example.com:443", "other",
	)
	if m, _ := x.LookupName("a.example.com", 22); m.IP.String() != "192.0.2.1" {
		t.Errorf("a node's name stands for %s, want its InternalIP", m.IP)
	}
}

func TestRouteGoesOnlyWithTheObjectThatBroughtIt(t *testing.T) {
	x := twoNodes()
	x.SetPod(pod("job", "a", "10.42.7.7"))
	x.SetPod(pod("job", "a", "10.42.7.7", finished))
	expect(t, x, "10.42.7.7:80", "other cidr")
	x.SetPod(pod("next", "b", "10.42.7.7"))
	x.DeletePod(pod("job", "a", "10.42.7.7", finished))
	expect(t, x, "10.42.7.7:80", "pod node=b pod=next cidr")

	x.SetPod(pod("next", "b", "10.42.7.7", terminating))
	expect(t, x, "10.42.7.7:80", "pod node=b pod=next cidr")
	x.DeletePod(pod("next", "b", "10.42.7.7", func(p *corev1.Pod) { p.UID = "its predecessor" }))
	expect(t, x, "10.42.7.7:80", "pod node=b pod=next cidr")
	x.DeletePod(pod("next", "b", ""))
	expect(t, x, "10.42.7.7:80", "other cidr")
}

func TestRivalClaimsAreRanked(t *testing.T) {
	x := twoNodes()
	x.SetService(service("hook", "10.43.0.7"))
	x.SetNode(NodeOf(apiNode("c", "InternalIP=192.0.2.3", "ExternalIP=10.43.0.7", "Hostname=a")))
	x.SetPod(pod("on-a-node", "b", "192.0.2.1"))
	x.SetPod(pod("leaving", "a", "10.42.1.1", terminating, createdAt(9)))
	x.SetPod(pod("staying", "b", "10.42.1.1", createdAt(1)))
	x.SetPod(pod("predecessor", "a", "10.42.7.1", terminating, createdAt(9)))
	x.SetPod(pod("successor", "b", "10.42.7.1", createdAt(1)))
	x.SetPod(pod("at-home", "a", "10.42.1.2", createdAt(1)))
	x.SetPod(pod("abroad", "b", "10.42.1.2", createdAt(9)))
	x.SetPod(pod("younger", "a", "10.42.7.3", createdAt(9)))
	x.SetPod(pod("older", "b", "10.42.7.3", createdAt(1)))
	expect(t, x,
		"10.43.0.7:443", "service service=hook",
		"a:10250", "kubelet node=a",
		"192.0.2.1:80", "node-port node=a",
		"10.42.1.1:80", "pod node=a pod=leaving cidr=a",
		"10.42.7.1:80", "pod node=b pod=successor cidr",
		"10.42.1.2:80", "pod node=a pod=at-home cidr=a",
		"10.42.7.3:80", "pod node=a pod=younger cidr",
	)
	if !slices.ContainsFunc(x.Entries(), func(e Entry) bool { return e.Object == "ns/abroad" && e.Note == "outranked by pod ns/at-home" }) {
		t.Errorf("the listing does not say who outranks ns/abroad: %v", x.Entries())
	}
}

func TestSharedNodeAddressIsReportedAndSurvivesOneDeletion(t *testing.T) {
	var logged bytes.Buffer
	x := NewIndex(slog.New(slog.NewTextHandler(&logged, nil)), testNetworks)
	a := NodeOf(apiNode("a", "InternalIP=192.0.2.1", "ExternalIP=203.0.113.1"))
	x.SetNode(a)
	x.SetNode(NodeOf(apiNode("behind-the-same-nat", "InternalIP=192.0.2.9", "ExternalIP=203.0.113.1")))
	if logged.Len() > 0 || len(x.Clashes()) > 0 {
		t.Errorf("a shared external address counts as a clash: %s", &logged)
	}
	x.SetNode(NodeOf(apiNode("b", "InternalIP=192.0.2.1")))
	expect(t, x, "192.0.2.1:10250", "other rivals=a, b", "a:10250", "kubelet node=a", "b:10250", "kubelet node=b")
	if !strings.Contains(logged.String(), string(AliasAddressType)) || len(x.Clashes()) != 1 {
		t.Errorf("the clash is not reported with its cure: %s", &logged)
	}
	if got := show(x.LookupEndpoint(Endpoint{Address: netip.MustParseAddrPort("192.0.2.1:443"), Node: "b"})); got != "node-port node=b" {
		t.Errorf("an endpoint that names its node: got %q", got)
	}
	x.DeleteNode(a)
	expect(t, x, "192.0.2.1:10250", "kubelet node=b", "a:10250", "other")
}

func TestNodeChangesAreFollowed(t *testing.T) {
	x := twoNodes()
	moved := apiNode("b", "InternalIP=192.0.2.22", "10.42.20.0/24")
	moved.Status.DaemonEndpoints.KubeletEndpoint.Port = 20250
	changed := x.Changed()
	x.SetNode(NodeOf(moved))
	expect(t, x,
		"192.0.2.2:10250", "other",
		"192.0.2.22:10250", "node-port node=b",
		"192.0.2.22:20250", "kubelet node=b",
		"10.42.2.1:80", "other cidr",
		"10.42.20.1:80", "other cidr=b",
	)
	if !closed(changed) {
		t.Error("the change woke nobody")
	}
	changed, moved.ResourceVersion = x.Changed(), "a heartbeat"
	if x.SetNode(NodeOf(moved)); closed(changed) {
		t.Error("a heartbeat counts as a change")
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestEndpointsAreTheReadyOnesOfThePortAndFamily(t *testing.T) {
	var (
		ready    = discoveryv1.EndpointConditions{}
		unready  = discoveryv1.EndpointConditions{Ready: new(false)}
		draining = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
	)
	x := emptyIndex()
	x.SetService(service("hook", "10.43.0.7", "fd43::7"))
	check := func(at, want string) {
		t.Helper()
		usable, others := x.Endpoints(x.Lookup(netip.MustParseAddrPort(at)))
		var got []string
		for _, e := range usable {
			got = append(got, e.Address.String())
		}
		if slices.Sort(got); fmt.Sprint(got, others) != want {
			t.Errorf("%s: got %v and %d others, want %s", at, got, others, want)
		}
	}
	one := slice("one", "hook", 8443, endpoint("10.42.1.1", ready), endpoint("10.42.1.2", unready))
	x.SetEndpointSlice(one)
	x.SetEndpointSlice(slice("two", "hook", 9443, endpoint("10.42.2.1", ready), endpoint("10.42.2.2", draining), endpoint("a.name", ready)))
	x.SetEndpointSlice(slice("six", "hook", 8443, endpoint("fd42::1", ready)))
	x.SetEndpointSlice(slice("other", "another", 8443, endpoint("10.42.3.1", ready)))
	check("10.43.0.7:443", "[10.42.1.1:8443 10.42.2.1:9443] 2")
	check("[fd43::7]:443", "[[fd42::1]:8443] 0")
	x.DeleteEndpointSlice(one)
	x.SetEndpointSlice(slice("two", "hook", 9443, endpoint("10.42.2.1", unready), endpoint("10.42.2.2", draining)))
	check("10.43.0.7:443", "[10.42.2.2:9443] 1")
	x.SetEndpointSlice(slice("two", "another", 9443, endpoint("10.42.2.1", ready)))
	check("10.43.0.7:443", "[] 0")
}

func TestEndpointFollowsItsPodAheadOfADerivedSlice(t *testing.T) {
	x := emptyIndex()
	x.SetService(service("hook", "10.43.0.7"))
	const kubernetes, stale, current = "endpointslice-controller.k8s.io", "10.42.1.1", "10.42.1.9"
	for _, c := range []struct {
		manager string
		pod     *Pod
		want    string
	}{
		{kubernetes, pod("hook-0", "a", "fd42::9 "+current), current},
		{"an operator", pod("hook-0", "a", current), stale},
		{kubernetes, pod("hook-0", "b", current), stale},
		{kubernetes, pod("hook-0", "a", current, finished), stale},
		{kubernetes, pod("hook-0", "a", ""), stale},
	} {
		s := &discoveryv1.EndpointSlice{ObjectMeta: meta("one"), Ports: []discoveryv1.EndpointPort{{Name: new("https"), Port: new(int32(8443))}}}
		s.Labels = map[string]string{discoveryv1.LabelServiceName: "hook", discoveryv1.LabelManagedBy: c.manager}
		s.Endpoints = []discoveryv1.Endpoint{{Addresses: []string{stale}, NodeName: new("a"), TargetRef: &corev1.ObjectReference{Kind: "Pod", Name: "hook-0"}}}
		x.SetEndpointSlice(EndpointSliceOf(s))
		x.SetPod(c.pod)
		if got, _ := x.Endpoints(x.Lookup(netip.MustParseAddrPort("10.43.0.7:443"))); len(got) != 1 || got[0].Address.Addr().String() != c.want {
			t.Errorf("slice of %s, pod %+v: got %v, want %s", c.manager, c.pod, got, c.want)
		}
	}
}

func TestEndpointPicksAmongClaimantsButAddsNone(t *testing.T) {
	x := twoNodes()
	x.SetPod(pod("undeclared", "b", "192.0.2.2", hostNetwork))
	x.SetPod(pod("older", "a", "10.42.7.3", createdAt(1)))
	x.SetPod(pod("younger", "b", "10.42.7.3", createdAt(9)))
	for _, c := range []struct{ at, node, pod, want string }{
		{"192.0.2.2:9443", "b", "undeclared", "node-port node=b pod=undeclared"},
		{"10.42.7.3:443", "a", "older", "pod node=a pod=older cidr"},
		{"192.0.2.1:22", "b", "undeclared", "node-port node=a"},
		{"198.51.100.1:443", "a", "older", "other"},
	} {
		e := Endpoint{Address: netip.MustParseAddrPort(c.at), Node: c.node, Namespace: "ns", Pod: c.pod}
		if got := show(x.LookupEndpoint(e)); got != c.want {
			t.Errorf("%v: got %q, want %q", e, got, c.want)
		}
	}
}

func TestDebugLogNamesEachRoute(t *testing.T) {
	var logged bytes.Buffer
	x := NewIndex(slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug})), testNetworks)
	x.SetNode(NodeOf(apiNode("edge", "InternalIP=192.0.2.5")))
	for range 2 {
		x.SetPod(pod("web", "edge", "10.42.0.3 fd42::3"))
	}
	for _, want := range []string{"Node edge IP 192.0.2.5/32", "Node edge Pod IP 10.42.0.3/32", "Node edge Pod IP fd42::3/128"} {
		if n := strings.Count(logged.String(), "Tunnel server egress proxy updating "+want); n != 1 {
			t.Errorf("%q is logged %d times, want once:\n%s", want, n, &logged)
		}
	}
}

// Few names and addresses, so that claims collide all the time.
func TestHistoryLeavesNoTrace(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 1))
		pick := func(prefix string) string { return fmt.Sprint(prefix, random.IntN(4)) }
		x := emptyIndex()
		nodes, pods := map[string]*Node{}, map[string]*Pod{}
		for step := range 60 {
			switch name := pick("n"); random.IntN(6) {
			case 0:
				nodes[name] = NodeOf(apiNode(name, pick("InternalIP=10.42.0."), pick("Hostname=n"), pick("10.42.0.0/2")))
				nodes[name].created, nodes[name].ControlPlane = random.Int64N(3), random.IntN(4) == 0
				x.SetNode(nodes[name])
			case 1:
				if n := nodes[name]; n != nil {
					x.DeleteNode(n)
					delete(nodes, name)
				}
			case 2:
				if p := pods[name]; p != nil {
					x.DeletePod(p)
					delete(pods, name)
				}
			default:
				states := []func(*corev1.Pod){finished, terminating, hostNetwork, createdAt(1), createdAt(2)}
				pods[name] = pod(name, pick("n"), pick("10.42.0."), states[random.IntN(len(states))],
					withPort(corev1.ContainerPort{ContainerPort: 80, HostPort: 80}), func(p *corev1.Pod) { p.UID = types.UID(fmt.Sprint(step)) })
				x.SetPod(pods[name])
			}
		}
		fresh := emptyIndex()
		for _, p := range pods {
			fresh.SetPod(p)
		}
		for _, n := range nodes {
			fresh.SetNode(n)
		}
		for i := range 5 {
			at := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 42, 0, byte(i)}), 80)
			named, _ := fresh.LookupName(fmt.Sprint("n", i), 80)
			expect(t, x, at.String(), show(fresh.Lookup(at)), fmt.Sprint("n", i, ":80"), show(named))
		}
		if got, want := x.Entries(), fresh.Entries(); !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d: the listing depends on history:\n%v\n%v", seed, got, want)
		}
		for _, p := range pods {
			x.DeletePod(p)
		}
		for _, n := range nodes {
			x.DeleteNode(n)
		}
		if left := len(x.nodeIPs) + len(x.nodeNames) + len(x.podIPs.first) + len(x.podIPs.further) + len(x.nodeRefs) + len(x.hostPorts) + x.podCIDRs.Size() + x.claimedCIDRs.Size() + len(x.aliases) + len(x.controlPlaneIPs); left > 0 || x.Size() != (Size{}) {
			t.Fatalf("seed %d: %d claims outlive their objects", seed, left)
		}
	}
}
