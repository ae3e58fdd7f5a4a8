//go:build linux

package sites_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/integration/lab"
)

// A fleet's nodes run the pod network and no kubelet. A node's own address in its pod CIDR stands in for a pod.
type fleet struct {
	*lab.Lab
	server *lab.Server
}

var bareServer = []string{"--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--disable=coredns"}

func (f fleet) join(t *testing.T, h *lab.Host, args ...string) *lab.Agent {
	t.Helper()
	agent := h.StartAgent(t, f.server, append(args, "--container-runtime-endpoint=/run/none.sock", metricsFlag)...)
	agent.WaitReady(t)
	f.server.StandInNode(t, h)
	return agent
}

func (f fleet) shop(t *testing.T, name string, nat lab.NAT) (*lab.Site, *lab.Host) {
	t.Helper()
	site := f.Site(t, name, nat)
	h := site.NodeHost(t, name)
	f.join(t, h)
	return site, h
}

func podIP(h *lab.Host) netip.Addr { return netip.MustParsePrefix(h.PodCIDR()).Addr().Next() }

// connect opens one TCP connection over the pod network. Each call of the result sends data there and back.
func connect(t *testing.T, from, to *lab.Host) (exchange func()) {
	t.Helper()
	listener := to.Listen(t, ":0")
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.Copy(conn, conn)
		}
	}()
	conn, err := from.DialContext(t.Context(), "tcp", netip.AddrPortFrom(podIP(to), uint16(listener.Addr().(*net.TCPAddr).Port)).String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return func() {
		t.Helper()
		sent, got := make([]byte, 256<<10), make([]byte, 256<<10)
		_, _ = rand.Read(sent)
		_ = conn.SetDeadline(time.Now().Add(lab.WaitLimit))
		go func() { _, _ = conn.Write(sent) }()
		if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, sent) {
			t.Fatalf("the connection from %s to %s lost data (%v)", from.Name, to.Name, err)
		}
	}
}

func TestPathsBetweenSites(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	f := fleet{l, l.Host(t, "server").StartServer(t, append(bareServer, wireGuard)...)}
	_, office := f.shop(t, "office", lab.PortPreserving)
	t.Run("ARevokedNodesKeyIsRefused", func(t *testing.T) { f.revoked(t, office) })
	for name, check := range map[string]func(*testing.T, *lab.Host){
		"OrdinaryNATsGoDirectAndFallBack":       f.directAndBack,
		"ARandomPortNATIsRelayed":               f.randomPort,
		"ANodeBehindAnHTTPProxyIsRelayed":       f.httpProxy,
		"AShopWorksWithoutItsUplink":            f.offline,
		"ANodeSendsOnlyAsItselfAndUntilDeleted": f.distrust,
		"WhatIsMissingIsNamed":                  f.missing,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(t, office)
		})
	}
}

func (f fleet) directAndBack(t *testing.T, office *lab.Host) {
	site, shop := f.shop(t, "direct", lab.PortPreserving)
	if pong := waitPath(t, office, shop, podnet.Direct); pong.Address != site.Router.IP {
		t.Errorf("the path leads to %s, not to the router at %s", pong.Address, site.Router.IP)
	}
	waitPath(t, shop, office, podnet.Direct)
	exchange := connect(t, shop, office)
	exchange()
	if got := metric(t, shop, sentBytes("direct")); got < 256<<10 {
		t.Errorf("%v bytes were counted as direct", got)
	}
	site.SetNAT(t, lab.NoUDP)
	exchange()
	waitPath(t, shop, office, podnet.Relayed)
	site.SetNAT(t, lab.PortPreserving)
	waitPath(t, shop, office, podnet.Direct)
	exchange()
}

func (f fleet) randomPort(t *testing.T, office *lab.Host) {
	_, shop := f.shop(t, "random", lab.RandomPort)
	waitPath(t, shop, office, podnet.Relayed)
	connect(t, shop, office)()
	// A node that is not behind a NAT can still be reached directly.
	open := f.NodeHost(t, "open")
	f.join(t, open)
	waitPath(t, open, shop, podnet.Direct)
	waitPath(t, shop, office, podnet.Relayed)
}

func (f fleet) httpProxy(t *testing.T, office *lab.Host) {
	site := f.Site(t, "proxied", lab.NoUDP)
	site.Router.Partition(t, f.server.Host)
	proxy := f.Host(t, "proxy")
	proxy.Serve(t, proxy.Address(3128), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		far, err := proxy.DialContext(r.Context(), "tcp", r.Host)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near); _ = far.Close() }()
		_, _ = io.Copy(near, far)
	}))
	shop := site.NodeHost(t, "proxied")
	shop.Env = append(shop.Env, "HTTPS_PROXY=http://"+proxy.Address(3128))
	f.join(t, shop)
	waitPath(t, office, shop, podnet.Relayed)
	connect(t, office, shop)()
}

func (f fleet) offline(t *testing.T, _ *lab.Host) {
	site, till := f.shop(t, "till", lab.PortPreserving)
	backRoom := site.NodeHost(t, "back-room")
	agent := f.join(t, backRoom)
	if pong := waitPath(t, backRoom, till, podnet.Direct); pong.Address != till.IP && pong.Address != till.IP6 {
		t.Errorf("the path leads to %s, not over the LAN", pong.Address)
	}
	for _, name := range []string{"peers.json", "wireguard.key"} {
		if info, err := os.Stat(filepath.Join(backRoom.DataDir, "agent", name)); err != nil || info.Mode() != 0o600 {
			t.Errorf("%s: %v, %v", name, info, err)
		}
	}
	site.Router.Partition(t, f.server.Host)
	backRoom.Reboot(t)
	agent.Restart(t)
	waitPath(t, till, backRoom, podnet.Direct)
	connect(t, backRoom, till)()

	backRoom.PowerOff()
	till.Postern(t, "ping", backRoom.Name).Fails(t, "back-room", "UDP port 51820")
	waitStatus(t, till, "back-room", "FAILING", "UDP port 51820")
}

func (f fleet) distrust(t *testing.T, office *lab.Host) {
	_, shop := f.shop(t, "stolen", lab.PortPreserving)
	waitPath(t, shop, office, podnet.Direct)
	const forged, honest = "from another's pod", "from its own address"
	seen := map[string]*lab.Capture{}
	for _, text := range []string{forged, honest} {
		seen[text] = office.Capture(t, podnet.WireGuardName, text)
	}
	send := func(text string, from, to netip.Addr) {
		err := shop.InNetwork(func() error {
			conn, err := net.DialUDP("udp", &net.UDPAddr{IP: from.AsSlice()}, &net.UDPAddr{IP: to.AsSlice(), Port: 9})
			if err == nil {
				_, err = io.WriteString(conn, text)
				err = errors.Join(err, conn.Close())
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	another := netip.MustParseAddr("10.42.250.7")
	shop.AddAddress(t, another.String())
	send(forged, another, podIP(office))
	send(honest, podIP(shop), podIP(office))
	lab.Eventually(t, "the honest packet", func() error {
		if seen[honest].Matches.Load() == 0 {
			return errors.New("it has not arrived")
		}
		return nil
	})
	if seen[forged].Matches.Load() > 0 {
		t.Error("a packet from another node's pod address arrived")
	}

	// The thief keeps the list of peers, and has no token.
	shop.Run(t, "iptables", "-I", "OUTPUT", "-d", f.server.Host.IP.String(), "-j", "DROP").OK(t)
	f.server.Kubectl(t, "delete", "node", shop.Name).OK(t)
	lab.Eventually(t, "the office to drop the node", func() error {
		if output := office.Postern(t, "ping", shop.Name, "--count=1").Output(); !strings.Contains(output, "no node") {
			return errors.New(output)
		}
		return nil
	})
	before := seen[honest].Matches.Load()
	send(honest, podIP(shop), podIP(office))
	shop.Postern(t, "ping", office.Name, "--count=1").Fails(t, "office")
	if seen[honest].Matches.Load() > before {
		t.Error("a packet of the deleted node arrived")
	}
}

func (f fleet) missing(t *testing.T, office *lab.Host) {
	h := f.NodeHost(t, "lacking")
	h.Run(t, "mount", "-t", "tmpfs", "none", "/dev/net").OK(t)
	var taken net.PacketConn
	if err := h.InNetwork(func() (err error) {
		taken, err = net.ListenPacket("udp", ":51820")
		return err
	}); err != nil {
		t.Fatal(err)
	}
	agent := f.join(t, h)
	waitStatus(t, h, "pod network", "FAILING", "UDP port 51820", "in use", "stop the program")
	_ = taken.Close()
	waitStatus(t, h, "pod network", "FAILING", "/dev/net/tun", "modprobe tun")
	h.Run(t, "umount", "/dev/net").OK(t)
	waitPath(t, h, office, podnet.Direct)
	if lines := agent.Log().Lines("/dev/net/tun"); len(lines) != 1 {
		t.Errorf("the log has %q", lines)
	}
	h.Run(t, "ip", "link", "delete", podnet.WireGuardName).OK(t)
	waitPath(t, h, office, podnet.Direct)
}

func TestAnotherServerTakesOverTheRelay(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	args := append(bareServer, wireGuard, metricsFlag)
	f := fleet{l, l.Host(t, "server-1").StartServer(t, args...)}
	servers := map[string]*lab.Host{"server-1": f.server.Host, "server-2": l.Host(t, "server-2")}
	servers["server-2"].JoinServer(t, f.server, args...).WaitReady(t)
	// One shop reaches the servers only through a balancer, which takes them in turn.
	var turn atomic.Int32
	go lab.Relay(l.Hub.Listen(t, l.Hub.Address(6443)), func() (net.Conn, error) {
		return l.Hub.DialContext(t.Context(), "tcp", servers[fmt.Sprint("server-", 1+turn.Add(1)%2)].Address(6443))
	})
	site := l.Site(t, "a", lab.NoUDP)
	site.Router.Partition(t, servers["server-1"], servers["server-2"])
	a := site.NodeHost(t, "a")
	f.join(t, a, "--server=https://"+l.Hub.Address(6443))
	_, b := f.shop(t, "b", lab.NoUDP)
	first := waitPath(t, a, b, podnet.Relayed).Server
	exchange := connect(t, a, b)
	exchange()
	for _, h := range servers {
		lab.Eventually(t, "both nodes at the relay of "+h.Name, func() error {
			if n := metric(t, h, "postern_relay_nodes"); n != 2 {
				return fmt.Errorf("it has %v", n)
			}
			return nil
		})
	}
	servers[first].Isolate(t)
	exchange()
	if second := waitPath(t, a, b, podnet.Relayed).Server; second == first || servers[second] == nil {
		t.Errorf("the relay was %s, and is now %s", first, second)
	}
}

func TestVXLANNamesWhomItCannotReach(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	f := fleet{l, l.Host(t, "server").StartServer(t, append(bareServer, "--flannel-external-ip")...)}
	// Each has a node-ip that the other has no route to, as in two clouds.
	var hosts []*lab.Host
	for i := range 2 {
		h, private := l.NodeHost(t, fmt.Sprint("cloud-", i)), fmt.Sprintf("172.16.%d.5", i)
		h.AddAddress(t, private)
		h.Run(t, "iptables", "-t", "nat", "-A", "POSTROUTING", "-s", private, "-j", "SNAT", "--to-source", h.IP.String()).OK(t)
		// One route as the first release left it, and one of Calico's.
		for _, cidr := range []string{"10.42.200.0/24", "10.42.201.64/26"} {
			h.Run(t, "ip", "route", "add", cidr, "via", l.Hub.IP.String(), "proto", "80").OK(t)
		}
		f.join(t, h, "--node-ip="+private, "--node-external-ip="+h.IP.String())
		hosts = append(hosts, h)
	}
	if pong := waitPath(t, hosts[0], hosts[1], podnet.Direct); pong.Address != hosts[1].IP {
		t.Errorf("the path leads to %s", pong.Address)
	}
	if left := hosts[0].Run(t, "ip", "route", "show", "proto", "80").OK(t); !strings.HasPrefix(left, "10.42.201.64/26") || strings.Contains(left, "/24") {
		t.Errorf("the routes of protocol 80 are:\n%s", left)
	}
	_, one := f.shop(t, "shop-1", lab.PortPreserving)
	f.shop(t, "shop-2", lab.PortPreserving)
	waitStatus(t, one, "shop-2", "FAILING", "this node's address", "wireguard-native")
	waitStatus(t, hosts[0], "shop-1", "FAILING", "UDP port 8472", "wireguard-native")
	if status := hosts[0].Postern(t, "status").Output(); strings.Contains(status, "cloud-1") {
		t.Errorf("status names a peer that answers:\n%s", status)
	}
}
