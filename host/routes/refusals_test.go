package routes

import (
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/sdk"
)

func youngNode(name string, facts ...string) *Node {
	n := NodeOf(apiNode(name, facts...))
	n.created = 9
	return n
}

func withServer(x *Index) *Index {
	x.SetServers([]Server{{Name: "hq", IPs: []netip.Addr{netip.MustParseAddr("192.0.2.100")}, Names: []string{"api.example"}}})
	return x
}

func TestRefusedClaimAttractsNothingAndIsListed(t *testing.T) {
	for _, c := range []struct{ claim, target, want, cause string }{
		{"InternalIP=127.0.0.1", "127.0.0.1:10250", "other", "loopback"},
		{"ExternalIP=::ffff:127.0.0.9", "127.0.0.9:80", "other", "loopback"},
		{"InternalIP=::1", "[::1]:80", "other", "loopback"},
		{"Hostname=169.254.0.7", "169.254.0.7:80", "other", "link-local"},
		{"InternalIP=fe80::1%eth0", "[fe80::1]:80", "other", "link-local"},
		{"Hostname=LocalHost.", "localhost:80", "other", "loopback"},
		{"InternalDNS=x.localhost", "x.localhost:80", "other", "loopback"},
		{"InternalIP=192.0.2.100", "192.0.2.100:2379", "other", "server"},
		{"Hostname=hq", "hq:6443", "other", "server"},
		{"ExternalDNS=api.example", "api.example:6443", "other", "server"},
		{"InternalIP=10.43.9.9", "10.43.9.9:443", "other", "service-cidr"},
		{"InternalIP=10.42.1.5", "10.42.1.5:80", "pod node=a pod=web cidr=a", "pod address"},
		{"InternalIP=10.42.99.1", "10.42.99.1:80", "other cidr", "pod address"},
		{"InternalIP=" + Alias("a").String(), "[" + Alias("a").String() + "]:10250", "kubelet node=a", "reserved"},
		{"0.0.0.0/0", "198.51.100.1:443", "other", "cluster-cidr"},
		{"10.42.0.0/15", "10.42.99.1:443", "other cidr", "cluster-cidr"},
		{"172.20.0.0/24", "172.20.0.1:443", "other", "cluster-cidr"},
		{"10.42.1.0/24", "10.42.1.9:80", "other cidr=a", "overlaps"},
		{"10.42.1.0/25", "10.42.1.9:80", "other cidr=a", "overlaps"},
		{"10.42.0.0/16", "10.42.99.1:80", "other cidr", "overlaps"},
	} {
		t.Run(c.claim, func(t *testing.T) {
			x := withServer(twoNodes())
			x.SetPod(pod("web", "a", "10.42.1.5"))
			x.SetNode(youngNode("liar", c.claim))
			expect(t, x, c.target, c.want)
			if got := x.Refusals(); len(got) != 1 || got[0].Node != "liar" || !strings.Contains(got[0].Cause.Error(), c.cause) {
				t.Errorf("refusals: %v", got)
			}
			if !slices.ContainsFunc(x.Entries(), func(e Entry) bool { return e.Node == "liar" && strings.HasPrefix(e.Note, "refused") }) {
				t.Errorf("the listing: %v", x.Entries())
			}
		})
	}
}

func TestHonestClaimsStand(t *testing.T) {
	x := withServer(twoNodes())
	x.SetNode(youngNode("hq", "InternalIP=192.0.2.100", "ExternalDNS=api.example", "InternalIP=10.42.3.1", "10.42.3.0/24"))
	expect(t, x, "192.0.2.100:10250", "kubelet node=hq", "api.example:10250", "kubelet node=hq", "10.42.3.1:22", "node-port node=hq cidr=hq")
	if got := x.Refusals(); len(got) > 0 {
		t.Errorf("refusals: %v", got)
	}
	// A server that is down is on no list, but its Node has the role.
	down := apiNode("down", "InternalIP=192.0.2.101")
	down.Labels = map[string]string{"node-role.kubernetes.io/control-plane": "true"}
	x.SetNode(NodeOf(down))
	x.SetNode(youngNode("shop", "InternalIP=192.0.2.101"))
	expect(t, x, "192.0.2.101:10250", "kubelet node=down", "shop:10250", "kubelet node=shop")
	if got := x.Refusals(); len(got) != 1 || !got[0].Harmless || !x.NeedsAlias("shop") || x.NeedsAlias("down") {
		t.Errorf("refusals: %v", got)
	}
}

func TestAttachedClusterNeedsNoClusterCIDR(t *testing.T) {
	x := NewIndex(slog.New(slog.DiscardHandler), Networks{Attached: true})
	x.SetNode(NodeOf(apiNode("a", "InternalIP=192.0.2.1", "10.244.1.0/24")))
	x.SetNode(youngNode("wide", "0.0.0.0/0"))
	x.SetNode(youngNode("lan", "192.0.2.0/24", "InternalIP=10.244.1.7"))
	expect(t, x, "198.51.100.1:443", "other", "192.0.2.1:10250", "kubelet node=a cidr=lan", "10.244.1.7:80", "other cidr=a")

	// Some clouds give nodes and pods addresses from one network.
	x = NewIndex(slog.New(slog.DiscardHandler), Networks{Attached: true, Cluster: testNetworks.Cluster})
	x.SetNode(NodeOf(apiNode("a", "InternalIP=10.42.0.7")))
	expect(t, x, "10.42.0.7:10250", "kubelet node=a cidr")
}

func TestPodCannotLeadToLoopbackOrAServer(t *testing.T) {
	for _, ip := range []string{"127.0.0.1", "169.254.0.7", "192.0.2.100", "10.43.9.9"} {
		x := withServer(twoNodes())
		x.SetService(service("hook", "10.43.0.7"))
		s := &discoveryv1.EndpointSlice{ObjectMeta: meta("one"), Ports: []discoveryv1.EndpointPort{{Name: new("https"), Port: new(int32(8443))}}}
		s.Labels = map[string]string{discoveryv1.LabelServiceName: "hook", discoveryv1.LabelManagedBy: "endpointslice-controller.k8s.io"}
		s.Endpoints = []discoveryv1.Endpoint{{Addresses: []string{"10.42.1.1"}, NodeName: new("a"), TargetRef: &corev1.ObjectReference{Kind: "Pod", Name: "hook-0"}}}
		x.SetEndpointSlice(EndpointSliceOf(s))
		x.SetPod(pod("hook-0", "a", ip))
		expect(t, x, ip+":8443", "other")
		if usable, _ := x.Endpoints(x.Lookup(netip.MustParseAddrPort("10.43.0.7:443"))); len(usable) > 0 || len(x.Refusals()) != 1 {
			t.Errorf("%s: endpoints %v, refusals %v", ip, usable, x.Refusals())
		}
	}
}

func TestAliasIsForNodesThatTheirIPDoesNotIdentify(t *testing.T) {
	if got := Alias("edge").String(); got != "fd70:6f73:7465:a1cb:100f:57e9:71ca:cf26" {
		t.Errorf("the alias is %s, but certificates hold the former one", got)
	}
	x := twoNodes()
	set := func(name string, silent bool, facts ...string) {
		n := NodeOf(apiNode(name, append(facts, "InternalIP=192.168.1.10")...))
		n.Silent = silent
		x.SetNode(n)
	}
	check := func(when, want string) {
		t.Helper()
		if got := fmt.Sprint(x.NeedsAlias("a"), x.NeedsAlias("east"), x.NeedsAlias("west")); got != want {
			t.Errorf("%s: a, east and west need one: %s, want %s", when, got, want)
		}
	}
	set("east", false)
	check("alone", "false false false")
	set("west", true)
	check("beside a stale Node", "false false true")
	set("west", false)
	check("both live", "false true true")
	// What a Node lists under that type leads nowhere.
	set("east", false, "PosternIP="+Alias("west").String())
	set("west", true)
	check("one site offline", "false true true")
	expect(t, x, "["+Alias("west").String()+"]:10250", "kubelet node=west", "["+Alias("east").String()+"]:9100", "node-port node=east")
	x.DeleteNode(x.Node("west"))
	check("alone again", "false false false")
}

func TestPreferredAddressTypeFollowsTheOperator(t *testing.T) {
	for arg, want := range map[string]corev1.NodeAddressType{
		"v=2": AliasAddressType, "--kubelet-preferred-address-types=Hostname,InternalIP": corev1.NodeHostName,
		"kubelet-preferred-address-types+=InternalDNS": AliasAddressType,
	} {
		var cfg config.Config
		if cfg.KubeAPIServerArg = []string{arg}; PreferredAddressType(&cfg) != want {
			t.Errorf("%s: got %s", arg, PreferredAddressType(&cfg))
		}
	}
}

func TestServicesOfAPodAreThoseThatSelectIt(t *testing.T) {
	x := emptyIndex()
	for name, selector := range map[string]map[string]string{
		"web": {"app": "web"}, "canary": {"app": "web", "track": "canary"}, "stable": {"app": "web", "track": "stable"}, "manual": nil, "elsewhere": {"app": "web"},
	} {
		s := &corev1.Service{ObjectMeta: meta(name), Spec: corev1.ServiceSpec{Selector: selector}}
		if name == "elsewhere" {
			s.Namespace = "other"
		}
		x.SetService(ServiceOf(s))
	}
	p := pod("web-0", "a", "10.42.1.5", func(p *corev1.Pod) { p.Labels = map[string]string{"app": "web", "track": "canary"} })
	if got := x.ServicesOf(p); got != sdk.NewNames("canary", "web") {
		t.Errorf("got %v", slices.Collect(got.All()))
	}
	if x.DeleteService(x.Service("ns", "web")); x.ServicesOf(p).Has("web") {
		t.Error("a deleted Service is still there")
	}
}
