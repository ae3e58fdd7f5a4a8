//go:build linux

package sites_test

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/integration/lab"
)

// Both shops have 192.168.1.10, one router drops all UDP, and the server is behind a balancer.
func TestTwoShopsAreOneCluster(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	server := l.Host(t, "server").StartServer(t, "--disable-agent", wireGuard, metricsFlag,
		"--cluster-cidr=10.42.0.0/16,fd00:42::/56", "--service-cidr=10.43.0.0/16,fd00:43::/112")
	go lab.Relay(l.Hub.Listen(t, l.Hub.Address(6443)), func() (net.Conn, error) {
		return l.Hub.DialContext(t.Context(), "tcp", server.Host.Address(6443))
	})
	const secret = "what-only-the-pods-may-see"
	var hosts []*lab.Host
	var outside, inside []*lab.Capture
	for i, nat := range []lab.NAT{lab.PortPreserving, lab.NoUDP} {
		name := fmt.Sprint("shop-", i+1)
		site := l.Site(t, name, nat)
		site.Router.Partition(t, server.Host)
		h := site.NodeHost(t, name)
		h.AddImage(t, workloadImage, workload.Path(t))
		h.StartAgent(t, server, "--server=https://"+l.Hub.Address(6443), fmt.Sprintf("--node-ip=%s,%s", h.IP, h.IP6), metricsFlag)
		hosts, outside = append(hosts, h), append(outside, site.Router.Capture(t, "eth0", secret))
	}
	if hosts[0].IP != hosts[1].IP {
		t.Fatalf("the shops have the addresses %s and %s", hosts[0].IP, hosts[1].IP)
	}
	server.WaitKubectl(t, "shop-2", "get", "node", "shop-1", "shop-2")
	server.Apply(t, webOn("shop-1", "till-1", "")+webOn("shop-2", "till-2", ""))
	one, two := waitPod(t, server, "till-1"), waitPod(t, server, "till-2")
	if len(one.Status.PodIPs) != 2 {
		t.Fatalf("the pod has the addresses %v", one.Status.PodIPs)
	}
	for _, h := range hosts {
		inside = append(inside, h.Capture(t, podnet.WireGuardName, secret))
	}

	// CoreDNS runs in one of the shops, and needs the API through the kubernetes Service.
	for from, to := range map[string]string{one.Name: two.Name, two.Name: one.Name} {
		waitExec(t, server, from, to, "wget -qO- http://"+to+".default.svc.cluster.local")
		waitExec(t, server, from, "done", fmt.Sprintf("wget -qO- http://%s/log/%s && echo done", to, secret))
		server.WaitKubectl(t, to+" is up\n", "logs", to)
		server.WaitKubectl(t, secret, "logs", to)
		waitExec(t, server, from, "gitVersion", "/workload -ask-api /version")
		waitExec(t, server, from, "mtu 1420", "ip link show eth0")
	}
	checkPodsReachEachOther(t, server, one, two)

	for i := range hosts {
		lab.Eventually(t, "the captures to see the traffic", func() error {
			if inside[i].Matches.Load() == 0 || outside[i].Bytes.Load() < 4<<20 {
				return fmt.Errorf("%d matches inside, and %d bytes outside", inside[i].Matches.Load(), outside[i].Bytes.Load())
			}
			return nil
		})
		if n := outside[i].Matches.Load(); n > 0 {
			t.Errorf("%d packets outside %s show what the pods sent", n, hosts[i].Name)
		}
		if relayed, direct := metric(t, hosts[i], sentBytes("relay")), metric(t, hosts[i], sentBytes("direct")); relayed < 2<<20 || direct > 0 {
			t.Errorf("%s counts %v bytes relayed and %v direct", hosts[i].Name, relayed, direct)
		}
	}
	if got := metric(t, server.Host, "postern_relay_bytes_total"); got < 4<<20 {
		t.Errorf("the server counts %v relayed bytes", got)
	}
	if got := hosts[0].Postern(t, "ping", "shop-2", "--count=1").OK(t); !strings.HasPrefix(got, "shop-2: relayed by server, round trip ") {
		t.Errorf("ping says %q", got)
	}
	hosts[0].Postern(t, "ping", "shop-9").Fails(t, `no node "shop-9"`)
	waitStatus(t, hosts[0], "peers", "ok", "0 direct, 1 relayed")
}

// This is the procedure in docs/sites.md, with a server that is a node.
func TestARunningClusterMovesFromVXLANToWireGuard(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	first, edge := l.NodeHost(t, "server"), l.NodeHost(t, "edge")
	for _, h := range []*lab.Host{first, edge} {
		h.AddImage(t, workloadImage, workload.Path(t))
	}
	server := first.StartServer(t, "--disable=coredns")
	agent := edge.StartAgent(t, server)
	server.WaitKubectl(t, "edge", "get", "node", "edge")
	server.Apply(t, webOn("server", "one", "")+webOn("edge", "two", "kubernetes.io/ingress-bandwidth: 80M"))
	one, two := waitPod(t, server, "one"), waitPod(t, server, "two")
	checkPodsReachEachOther(t, server, one, two)
	if limits := edge.Run(t, "tc", "qdisc", "show").OK(t); !strings.Contains(limits, "rate 80Mbit") {
		t.Errorf("the pod's bandwidth is not limited:\n%s", limits)
	}
	if pong := waitPath(t, edge, first, podnet.Direct); pong.Backend != podnet.VXLAN || pong.Address != first.IP {
		t.Errorf("before the move, ping says %+v", pong)
	}

	server.Stop(t)
	server.Restart(t, wireGuard)
	agent.WaitLog(t, "The pod network is up", "wireguard-native")
	// The pods are the same, and still have vxlan's larger MTU.
	checkPodsReachEachOther(t, server, one, two)
	waitExec(t, server, two.Name, "mtu 1450", "ip link show eth0")
	if pong := waitPath(t, edge, first, podnet.Direct); pong.Backend != podnet.WireGuard || pong.Address != first.IP {
		t.Errorf("after the move, ping says %+v", pong)
	}
	edge.Run(t, "ip", "link", "show", podnet.VXLANName).Fails(t, "does not exist")

	agent.Stop(t)
	if route := edge.Run(t, "ip", "route", "get", one.Status.PodIP).OK(t); !strings.Contains(route, podnet.WireGuardName) {
		t.Errorf("while the agent is stopped, pod traffic takes the route %s", route)
	}
	edge.Postern(t, "killall").OK(t)
	if left := edge.Run(t, "sh", "-c", "ip link; ip route; iptables-save; nft list tables").OK(t); strings.Contains(strings.ToLower(left), "postern") {
		t.Errorf("killall left:\n%s", left)
	}
}
