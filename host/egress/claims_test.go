package egress

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/sdk"
)

func TestNoClaimAttractsTheControlPlaneSelection(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.addNode("b", "203.0.113.5", func(n *routes.Node) { n.Names = append(n.Names, "login.example") })
		w.addPod("decoy", "b", "203.0.113.6")
		w.addService("manual", "10.43.0.8", "203.0.113.5")
		w.names = map[string][]string{"login.example": {"203.0.113.6"}}
		targets := []string{"203.0.113.5:443", "203.0.113.6:443", "login.example:443", "10.43.0.8:443"}
		for _, target := range targets {
			route, _ := w.reach(target)
			equal(t, "the cluster selection to "+target, route.Agent, "b")
		}
		w.caller, w.requests, w.dials = sdk.CallerControlPlane, nil, nil
		for _, target := range targets {
			w.reach(target)
		}
		dialled(t, w, "direct 203.0.113.5:443", "direct 203.0.113.6:443", "direct 203.0.113.6:443", "direct 203.0.113.5:8443")
		for _, r := range w.requests {
			equal(t, "facts", fmt.Sprint(r.Caller, r.Node.Name, r.Pod.Name), "controlplane")
		}
	})
}

func TestNodeWithAServersAddressIsReachedOnlyThroughItsTunnel(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.index.SetServers([]routes.Server{{Name: "hq", IPs: []netip.Addr{netip.MustParseAddr("192.0.2.2")}}})
		alias := routes.Alias("b")
		w.reach("192.0.2.2:10250")
		w.reach(netip.AddrPortFrom(alias, 10250).String())
		w.reach(netip.AddrPortFrom(alias, 9100).String())
		dialled(t, w, "direct 192.0.2.2:10250", "b b:10250 kubelet", "b b:9100")
		w.policy = always(sdk.Direct(""))
		w.miss(netip.AddrPortFrom(alias, 9100).String(), ReasonNoRoute, "refused")
		dialled(t, w)
	})
}

func TestStatusNamesRefusedClaimsAndSharedAddresses(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		says := func(healthy bool, part string) bool {
			return slices.ContainsFunc(w.report(t.Context()), func(i health.Item) bool { return i.Healthy == healthy && strings.Contains(i.Detail, part) })
		}
		w.byAlias = true
		w.addNode("c", "127.0.0.1")
		w.addNode("b", "192.0.2.1")
		equal(t, "loopback", says(false, "address 127.0.0.1 is refused"), true)
		equal(t, "without aliases", says(false, "shared by nodes a, b"), true)
		for _, name := range []string{"a", "b"} {
			w.addNode(name, "192.0.2.1", func(n *routes.Node) { n.Alias = routes.Alias(name).String() })
		}
		equal(t, "with aliases", says(true, "shared by nodes a, b"), true)
		equal(t, "explained", w.explain("node/b", false).Route.Agent, "b")
	})
}

func TestOnlyWhatLeavesTheClusterUsesTheProxy(t *testing.T) {
	asked := make(chan string, 1)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked <- r.Host
		_, _ = io.WriteString(w, "")
	}))
	defer proxy.Close()
	for name, value := range map[string]string{"HTTPS_PROXY": proxy.URL, "NO_PROXY": ".lan,198.51.100.0/24"} {
		t.Setenv(name, value)
		t.Setenv(strings.ToLower(name), value)
	}
	w := newWorld(t)
	w.useProxy, w.clusterDomain, w.builtin, w.policy = true, "cluster.local", true, always(sdk.Direct(""))
	w.addNode("c", "192.168.1.10")
	w.setAgent(tunnel.AgentInfo{Node: "c"})
	w.names = map[string][]string{"hook.example": {"203.0.113.5"}, "hook.lan": {"203.0.113.5"}, "listed.example": {"198.51.100.1"}, "c": {"192.168.1.10"}}
	way := func(target string) string {
		if route, _ := w.reach(target); route.Proxy != "" {
			return "proxy " + <-asked
		}
		return w.takeDials()[0]
	}
	for _, w.caller = range []sdk.Caller{sdk.CallerCluster, sdk.CallerControlPlane} {
		for _, host := range []string{"203.0.113.5", "hook.example", "unresolved.example"} {
			equal(t, host, way(host+":443"), "proxy "+host+":443")
		}
		for host, ip := range map[string]string{
			"hook.lan": "203.0.113.5", "listed.example": "198.51.100.1", "c": "192.168.1.10", "192.168.1.10": "192.168.1.10",
			"127.0.0.1": "127.0.0.1", "10.42.9.9": "10.42.9.9", "10.43.0.7": "10.43.0.7",
		} {
			equal(t, host, way(net.JoinHostPort(host, "443")), "direct "+ip+":443")
		}
		w.miss("hook.ns.svc:443", ReasonUnresolved)
	}
	// A custom policy that answers direct for a name judges its addresses.
	w.builtin = false
	equal(t, "judged address", way("hook.example:443"), "proxy 203.0.113.5:443")
	w.miss("unresolved.example:443", ReasonUnresolved)
}
