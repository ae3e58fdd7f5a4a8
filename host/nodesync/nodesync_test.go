package nodesync

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
)

type joined map[string]nodeinfo.Description

func (j joined) Description(name string) (nodeinfo.Description, bool) {
	d, ok := j[name]
	return d, ok
}
func (joined) IsServer(name string) bool { return name == "server" }
func (joined) OnChange(func(string))     {}

var (
	address = []netip.Addr{netip.MustParseAddr("192.0.2.5")}
	members = joined{
		"server": {Name: "server", InternalIPs: address},
		"agent":  {Name: "agent", InternalIPs: address},
		"tunnel": {Name: "tunnel", InternalIPs: address, TunnelOnly: true},
		"cloud":  {Name: "cloud", InternalIPs: address, ExternalCloud: true},
	}
)

// completed returns a new Node after one pass, and fails if a second pass writes again.
func completed(t *testing.T, c Completer, name string) *corev1.Node {
	t.Helper()
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{etcdNameAnnotation: "server", "mine": "kept"}},
		Spec:       corev1.NodeSpec{Taints: []corev1.Taint{{Key: uninitializedTaint}, {Key: "mine"}}},
	}
	client := fake.NewSimpleClientset(node)
	for range 2 {
		client.ClearActions()
		err := c.complete(t.Context(), client.CoreV1().Nodes(), node)
		if err == nil {
			node, err = client.CoreV1().Nodes().Get(t.Context(), name, metav1.GetOptions{})
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	if actions := client.Actions(); len(actions) != 1 {
		t.Errorf("a complete Node was written again: %v", actions)
	}
	return node
}

func TestCompleterWritesOnlyWhatIsItsOwn(t *testing.T) {
	c := Completer{Joined: members, EmbeddedEtcd: true}
	agent := completed(t, c, "agent")
	if len(agent.Labels) > 0 || agent.Annotations[etcdNameAnnotation] != "" || agent.Annotations["mine"] != "kept" ||
		!slices.Equal(agent.Spec.Taints, []corev1.Taint{{Key: "mine"}}) || len(agent.Status.Addresses) != 2 {
		t.Errorf("an agent's Node became %v", agent)
	}
	if tunnel := completed(t, c, "tunnel"); len(tunnel.Spec.Taints) != 2 || len(tunnel.Status.Addresses) != 0 || tunnel.Annotations[nodeinfo.AnnotationHostname] != "tunnel" {
		t.Errorf("the Node of someone else's kubelet became %v", tunnel)
	}
	if stranger := completed(t, c, "stranger"); len(stranger.Spec.Taints) != 2 || len(stranger.Annotations) != 2 {
		t.Errorf("a Node that never joined became %v", stranger)
	}
}

func TestServerWithAnExternalDatastoreHasNoEtcdRole(t *testing.T) {
	server := completed(t, Completer{Joined: members}, "server")
	if len(server.Labels) != 2 || server.Labels[rolePrefix+"control-plane"] != "true" || server.Annotations[etcdNameAnnotation] != "" {
		t.Errorf("it has %v and %v", server.Labels, server.Annotations)
	}
}

func TestOnlyNodesThatRunOurNetworkArePeers(t *testing.T) {
	var nodes []*corev1.Node
	for name, cidrs := range map[string][]string{"agent": {"10.42.1.0/24"}, "tunnel": {"10.42.2.0/24"}, "stranger": {"10.42.3.0/24"}, "server": nil} {
		nodes = append(nodes, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.NodeSpec{PodCIDRs: cidrs}})
	}
	if claims := (Publisher{Joined: members}).claims(nodes); len(claims) != 1 || claims[0].Name != "agent" {
		t.Errorf("got %v", claims)
	}
}

func TestDNSRevisionChangesOnlyWithTheObject(t *testing.T) {
	before, err := dnsObjects("cluster.local", address, CoreDNSImage)
	if err != nil {
		t.Fatal(err)
	}
	after, err := dnsObjects("other.example", address, CoreDNSImage)
	if err != nil {
		t.Fatal(err)
	}
	var changed []string
	for i, object := range before {
		if object.GetAnnotations()[revisionAnnotation] != after[i].GetAnnotations()[revisionAnnotation] {
			changed = append(changed, objectPath(object))
		}
	}
	if !slices.Equal(changed, []string{"/api/v1/namespaces/kube-system/configmaps/coredns"}) {
		t.Errorf("a new domain rewrites %v", changed)
	}
}

func TestDNSImageComesFromTheSystemDefaultRegistry(t *testing.T) {
	for registry, want := range map[string]string{"": CoreDNSImage, "mirror.example:5000": "mirror.example:5000/coredns/coredns:v1.12.1"} {
		objects, err := dnsObjects("cluster.local", address, dnsImage(registry))
		if err != nil {
			t.Fatal(err)
		}
		if text, _ := objects[len(objects)-1].MarshalJSON(); !strings.Contains(string(text), `"image":"`+want+`"`) {
			t.Errorf("with registry %q, no image %s in %s", registry, want, text)
		}
	}
}

func TestACloudControllerGetsOnlyTheNodesThatWaitForIt(t *testing.T) {
	for _, c := range []struct {
		node           string
		disabled, left bool
	}{{"cloud", true, true}, {"agent", true, false}, {"cloud", false, false}} {
		node := completed(t, Completer{Joined: members, ExternalCloud: c.disabled}, c.node)
		if (len(node.Spec.Taints) == 2) != c.left || (len(node.Status.Addresses) == 0) != c.left || node.Annotations[nodeinfo.AnnotationHostname] != c.node {
			t.Errorf("%+v: the Node became %v", c, node)
		}
	}
}

type refusing int

func (status refusing) Node(*http.Request) (string, error) {
	return "", &join.Refusal{Status: int(status), Message: "no"}
}

func TestADatastoreFaultIsNotTheNodesFault(t *testing.T) {
	for _, status := range []int{http.StatusServiceUnavailable, http.StatusUnauthorized} {
		answer := httptest.NewRecorder()
		nodesOnly(refusing(status), http.NotFoundHandler()).ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/", nil))
		if answer.Code != status {
			t.Errorf("%d became %d", status, answer.Code)
		}
	}
}
