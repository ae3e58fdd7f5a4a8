package site

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// shopFacts has a pod that got 10.42.0.9 in a reboot, and that Kubernetes has marked not ready, behind two Services.
func shopFacts() Facts {
	f := Facts{Node: "shop", ClusterDNS: []netip.Addr{netip.MustParseAddr("10.43.0.10")}, Resolvers: []Resolver{{netip.MustParseAddr("192.0.2.5"), 1053, 2053}}}
	f.Pods = []*corev1.Pod{{ObjectMeta: metav1.ObjectMeta{UID: "till"}, Status: corev1.PodStatus{
		PodIPs:     []corev1.PodIP{{IP: "fd00::9"}, {IP: "10.42.0.9"}},
		Conditions: []corev1.PodCondition{{Type: corev1.ContainersReady, Status: "True"}, {Type: corev1.PodReady, Status: "False"}},
	}}}
	for _, s := range [][2]string{{"till", "10.43.0.7"}, {"tills", "None"}, {"dns", "10.43.0.10"}} {
		f.Services = append(f.Services, &corev1.Service{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: s[0]},
			Spec:       corev1.ServiceSpec{ClusterIP: s[1], ClusterIPs: s[1:], Ports: []corev1.ServicePort{{Name: "p", Protocol: "UDP", Port: 53}}},
		})
		f.Slices = append(f.Slices, &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Namespace: "ns", Name: s[0] + "-x", Labels: map[string]string{discoveryv1.LabelServiceName: s[0]}},
			AddressType: discoveryv1.AddressTypeIPv4,
			Ports:       []discoveryv1.EndpointPort{{Name: new("p"), Protocol: new(corev1.ProtocolUDP), Port: new(int32(5353))}},
			Endpoints: []discoveryv1.Endpoint{
				{Addresses: []string{"10.42.0.2"}, NodeName: new("shop"), Hostname: new("here"), TargetRef: &corev1.ObjectReference{Kind: "Pod", UID: "till"}, Conditions: discoveryv1.EndpointConditions{Ready: new(false)}},
				{Addresses: []string{"10.42.1.2"}, NodeName: new("office"), Hostname: new("there")},
			},
		})
	}
	for name, target := range map[string]string{"alias": "till.ns.svc.cluster.local", "loop": "loop.ns.svc.cluster.local", "printer": "printer.lan"} {
		f.Services = append(f.Services, &corev1.Service{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: target},
		})
	}
	return f
}

func TestWhereAServiceLeads(t *testing.T) {
	const own, far = "10.42.0.9:5353", "10.42.1.2:5353"
	unready := func(f Facts) { f.Pods[0].Status.Conditions = nil }
	for name, c := range map[string]struct {
		edit  func(Facts)
		slice int
		want  string
	}{
		"to the own pod, at its new address": {func(Facts) {}, 0, own},
		"elsewhere if that is not ready":     {unready, 0, far},
		"or is being deleted":                {func(f Facts) { f.Pods[0].DeletionTimestamp = new(metav1.Now()) }, 0, far},
		"or waits for a readiness gate":      {func(f Facts) { f.Pods[0].Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "g"}} }, 0, far},
		"or is gone":                         {func(f Facts) { f.Pods[0].UID = "other" }, 0, far},
		"to an unready pod if it says so":    {func(f Facts) { unready(f); f.Services[0].Spec.PublishNotReadyAddresses = true }, 0, own},
		"DNS to the node itself":             {func(Facts) {}, 2, "192.0.2.5:1053"},
	} {
		f := shopFacts()
		c.edit(f)
		slice := NewView(f).Slice(f.Slices[c.slice])
		var got []string
		for _, e := range slice.Endpoints {
			if isReady(e) {
				got = append(got, fmt.Sprint(e.Addresses[0], ":", *slice.Ports[0].Port))
			}
		}
		if strings.Join(got, " ") != c.want || f.Slices[c.slice].Endpoints[0].Addresses[0] != "10.42.0.2" {
			t.Errorf("%s: got %v, want %s; the facts are now %v", name, got, c.want, f.Slices[c.slice])
		}
	}
}

func listen(t *testing.T, d *DNS) Resolver {
	t.Helper()
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	resolver, err := d.Listen(t.Context(), &running, netip.MustParseAddr("127.0.0.1"))
	if err != nil {
		t.Fatal(err)
	}
	return resolver
}

func ask(t *testing.T, network string, port uint16, question string) string {
	t.Helper()
	kind, name, _ := strings.Cut(question, " ")
	reply, _, err := (&dns.Client{Net: network, Timeout: time.Minute}).Exchange(new(dns.Msg).SetQuestion(name, dns.StringToType[kind]), fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		t.Fatal(err)
	}
	got := dns.RcodeToString[reply.Rcode]
	for _, record := range reply.Answer {
		got += " " + strings.TrimPrefix(record.String(), record.Header().String())
	}
	return got
}

func TestDNS(t *testing.T) {
	view := sync.OnceValue(func() *View { return NewView(shopFacts()) })
	loopback, none := []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}, func() []string { return nil }
	// It stands in for the shop's router.
	router := listen(t, NewDNS("lan", view, loopback, none))
	resolver := listen(t, NewDNS("cluster.local", view, loopback, func() []string { return []string{fmt.Sprint("127.0.0.1:", router.UDP)} }))
	for question, want := range map[string]string{
		"A Till.ns.svc.Cluster.local.":            "NOERROR 10.43.0.7",
		"AAAA till.ns.svc.cluster.local.":         "NOERROR",
		"A till.other.svc.cluster.local.":         "NXDOMAIN",
		"A tills.ns.svc.cluster.local.":           "NOERROR 10.42.0.9",
		"A there.tills.ns.svc.cluster.local.":     "NOERROR 10.42.1.2",
		"SRV _p._udp.till.ns.svc.cluster.local.":  "NOERROR 0 100 53 till.ns.svc.cluster.local.",
		"SRV _p._udp.tills.ns.svc.cluster.local.": "NOERROR 0 100 5353 here.tills.ns.svc.cluster.local. 0 100 5353 there.tills.ns.svc.cluster.local.",
		"A 10-42-0-9.ns.pod.cluster.local.":       "NOERROR 10.42.0.9",
		"A alias.ns.svc.cluster.local.":           "NOERROR till.ns.svc.cluster.local. 10.43.0.7",
		"A loop.ns.svc.cluster.local.":            "SERVFAIL",
		"A printer.ns.svc.cluster.local.":         "NXDOMAIN printer.lan.",
		"A till.ns.svc.lan.":                      "NOERROR 10.43.0.7",
		"A example.com.":                          "SERVFAIL",
	} {
		for network, port := range map[string]uint16{"udp": resolver.UDP, "tcp": resolver.TCP} {
			if got := ask(t, network, port, question); got != want {
				t.Errorf("%s over %s: got %q, want %q", question, network, got, want)
			}
		}
	}
	closed := listen(t, NewDNS("cluster.local", view, []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}, none))
	if got := ask(t, "udp", closed.UDP, "A till.ns.svc.cluster.local."); got != "REFUSED" {
		t.Errorf("a stranger got %q", got)
	}
}

func FuzzAnswer(f *testing.F) {
	view := NewView(shopFacts())
	d := NewDNS("cluster.local", func() *View { return view }, nil, func() []string { return nil })
	seed, _ := new(dns.Msg).SetQuestion("_p._udp.tills.ns.svc.cluster.local.", dns.TypeSRV).Pack()
	f.Add(seed)
	f.Fuzz(func(t *testing.T, packet []byte) {
		var query dns.Msg
		if query.Unpack(packet) == nil && len(query.Question) == 1 {
			if _, err := d.answer(&query).Pack(); err != nil {
				t.Error(err)
			}
		}
	})
}
