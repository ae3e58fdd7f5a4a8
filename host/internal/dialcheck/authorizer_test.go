package dialcheck

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/tunnel"
)

func edge(mode config.Mode, allow ...string) *Authorizer {
	options := Options{
		Node:    nodeinfo.Description{Name: "edge", InternalIPs: []netip.Addr{netip.MustParseAddr("192.0.2.5")}},
		Kubelet: netip.AddrPortFrom(netip.Addr{}, 10250), Log: slog.New(slog.DiscardHandler),
	}
	for _, text := range allow {
		rule, err := config.ParseAllowRule(text)
		if err != nil {
			panic(err)
		}
		options.Allow = append(options.Allow, rule)
	}
	a := New(options)
	a.Apply(tunnel.Settings{Mode: string(mode), ClusterCIDRs: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}})
	return a
}

func podAt(uid types.UID, ip string, edit func(*corev1.Pod)) *Pod {
	p := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: corev1.PodSpec{NodeName: "edge"}, Status: corev1.PodStatus{PodIPs: []corev1.PodIP{{IP: ip}}}}
	if edit != nil {
		edit(p)
	}
	return TrimPod(p)
}

// admits decides without dialling, and without waiting.
func admits(a *Authorizer, address string) bool {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	dest := netip.MustParseAddrPort(address)
	_, _, err := a.await(ended, tunnel.Target{}, []netip.Addr{dest.Addr()}, dest.Port())
	return err == nil
}

func TestEachModeAdmitsWhatItShould(t *testing.T) {
	modes := []config.Mode{config.ModeAgent, config.ModePod, config.ModeCluster}
	const always, fromPod, fromCluster, never = 0, 1, 2, 3
	for i, mode := range modes {
		a := edge(mode, "192.168.50.0/24:443")
		a.SetPod(podAt("web", "10.42.0.3", func(p *corev1.Pod) {
			p.Spec.Containers = []corev1.Container{{Ports: []corev1.ContainerPort{
				{ContainerPort: 80, HostPort: 8080}, {ContainerPort: 81}, {ContainerPort: 53, HostPort: 53, Protocol: corev1.ProtocolUDP},
			}}}
		}))
		a.SetPod(podAt("v6", "fd00::3", nil))
		a.SetPod(podAt("host", "192.0.2.5", func(p *corev1.Pod) {
			p.Spec.HostNetwork = true
			p.Spec.InitContainers = []corev1.Container{{Ports: []corev1.ContainerPort{{ContainerPort: 9100}}}}
		}))
		a.SetPod(podAt("done", "172.16.0.9", func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }))
		for address, from := range map[string]int{
			"192.0.2.5:10250": always, "192.168.50.7:443": always,
			"10.42.0.3:1": fromPod, "[::ffff:10.42.0.3]:1": fromPod, "[fd00::3]:1": fromPod, "192.0.2.5:8080": fromPod, "192.0.2.5:9100": fromPod,
			"10.42.9.9:80": fromCluster, "192.0.2.5:22": fromCluster, "192.0.2.5:81": fromCluster, "192.0.2.5:53": fromCluster,
			"192.168.50.7:22": never, "192.0.2.6:10250": never, "192.0.2.6:8080": never, "172.16.0.9:80": never, "127.0.0.1:10250": never,
		} {
			if got := admits(a, address); got != (i >= from) {
				t.Errorf("%s mode admits %s: %v", mode, address, got)
			}
		}
	}
}

func TestAWideClusterCIDRDoesNotOpenLoopback(t *testing.T) {
	a := edge(config.ModeCluster)
	a.Apply(tunnel.Settings{Mode: "cluster", ClusterCIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")}})
	if admits(a, "127.0.0.1:22") || admits(a, "0.0.0.0:22") || admits(a, "169.254.0.7:80") || !admits(a, "10.0.0.1:80") {
		t.Error("want only addresses that a pod can have")
	}
}

func TestAnAddressGoesOnlyWithItsLastPod(t *testing.T) {
	a := edge(config.ModePod)
	old, successor := podAt("old", "10.42.0.3", nil), podAt("new", "10.42.0.3", nil)
	a.SetPod(old)
	a.SetPod(successor)
	if a.DeletePod(old); !admits(a, "10.42.0.3:80") {
		t.Error("the address went with the former pod")
	}
	if a.DeletePod(successor); admits(a, "10.42.0.3:80") {
		t.Error("the address outlived its pods")
	}
}

func TestARefusalWaitsForAPodThatIsOnItsWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := edge(config.ModePod)
		ask := func(ip string) error {
			_, _, err := a.await(t.Context(), tunnel.Target{}, []netip.Addr{netip.MustParseAddr(ip)}, 80)
			return err
		}
		answer := make(chan error)
		go func() { answer <- ask("10.42.0.3") }()
		synctest.Wait()
		a.SetPod(podAt("late", "10.42.0.3", nil))
		if err := <-answer; err != nil {
			t.Error(err)
		}
		if err := ask("10.42.0.4"); !errors.Is(err, tunnel.ErrRefused) {
			t.Errorf("an unknown pod gave %v", err)
		}
	})
}

func TestTheKubeletIsDialledOnThisMachineAndOnlyAtItsPort(t *testing.T) {
	kubelet, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer kubelet.Close()
	at := netip.MustParseAddrPort(kubelet.Addr().String())
	a := edge(config.ModeAgent)
	node := &corev1.Node{}
	node.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(at.Port())
	a.SetNode(node)

	conn, err := a.Dial(t.Context(), tunnel.Target{Address: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.9"), at.Port()).String(), Kubelet: true})
	if err != nil || conn.RemoteAddr().String() != at.String() {
		t.Fatalf("Dial: %v, %v", conn, err)
	}
	_ = conn.Close()
	if admits(a, "192.0.2.5:10250") {
		t.Error("the former port is still open")
	}
}

func TestANameIsCheckedByItsAddresses(t *testing.T) {
	target, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer target.Close()
	_, port, _ := net.SplitHostPort(target.Addr().String())
	byName := tunnel.Target{Address: "localhost:" + port}
	if _, err := edge(config.ModeAgent).Dial(t.Context(), byName); !errors.Is(err, tunnel.ErrRefused) {
		t.Errorf("without a rule: %v", err)
	}
	conn, err := edge(config.ModeAgent, "127.0.0.1:"+port).Dial(t.Context(), byName)
	if err != nil {
		t.Fatalf("with a rule: %v", err)
	}
	_ = conn.Close()
}

func TestAStatusCannotOpenTheNodesOwnPorts(t *testing.T) {
	a := edge(config.ModePod)
	for _, ip := range []string{"192.0.2.5", "127.0.0.1", "169.254.0.7", "192.168.7.2", "10.42.0.1", "10.42.0.3"} {
		a.SetPod(podAt(types.UID(ip), ip, nil))
	}
	a.rules.interfaces = []netip.Prefix{netip.MustParsePrefix("192.168.7.2/24"), netip.MustParsePrefix("10.42.0.1/24")}
	for _, p := range a.rules.pods {
		if ip := p.ips[0].String(); admits(a, ip+":22") != (ip == "10.42.0.3") {
			t.Errorf("a pod at %s: admitted %v", ip, admits(a, ip+":22"))
		}
	}

	a = edge(config.ModeCluster)
	a.SetNode(&corev1.Node{
		Spec:   corev1.NodeSpec{PodCIDRs: []string{"0.0.0.0/0"}},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "127.0.0.1"}}},
	})
	if admits(a, "127.0.0.1:22") || admits(a, "192.168.7.1:80") {
		t.Error("the Node opened loopback or the LAN")
	}
}

func TestADialIsJudgedInTheModeOfTheServerThatAsks(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for last, asking := range map[config.Mode]config.Mode{config.ModeAgent: config.ModePod, config.ModePod: config.ModeAgent} {
		a := edge(last)
		a.SetPod(podAt("web", "10.42.0.3", nil))
		_, _, err := a.await(ended, tunnel.Target{Mode: string(asking)}, []netip.Addr{netip.MustParseAddr("10.42.0.3")}, 80)
		if (err == nil) != (asking == config.ModePod) {
			t.Errorf("a server in %s mode asks after one in %s mode spoke: %v", asking, last, err)
		}
	}
}
