//go:build linux

package main

import (
	"bufio"
	"crypto/ecdh"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/integration/lab"
)

const (
	// stockLink has a name under which the pod network accepts pods' addresses.
	stockLink = "postern.stock"
	stockPort = 51999
	podSpec   = `{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {nodeName: %[1]s, containers: [{name: main, image: %q}]}}`
)

// An end is a node and the one pod on it.
type end struct {
	*lab.Host
	podIP      string
	podNetwork string
	key        *ecdh.PrivateKey
}

// speed sends between the same two pods over each carrier. Each of Postern's runs follows one of stock wireguard-go's.
func speed(t lab.T, rounds int, length time.Duration) [][]string {
	l := lab.New(t)
	server := l.Host(t, "server").StartServer(t, wireGuard, "--disable-agent", "--disable-scheduler", "--disable=coredns", "--debug=false")
	a, b := startEnd(t, l, server, "a"), startEnd(t, l, server, "b")
	a.startStock(t, b)
	b.startStock(t, a)
	route := func(verb string) {
		a.Run(t, "ip", "route", verb, b.podIP, "dev", stockLink).OK(t)
		b.Run(t, "ip", "route", verb, a.podIP, "dev", stockLink).OK(t)
	}
	rows := [][]string{{"Pod to pod, one TCP stream", "Postern, MB/s", "Stock wireguard-go, MB/s", "Ratio"}}
	for _, path := range []string{"direct", "relayed"} {
		if path == "relayed" {
			for _, e := range []*end{a, b} {
				e.dropDirect(t, "iptables")
			}
		}
		waitPath(t, a.Host, b.Host, path)
		waitPath(t, b.Host, a.Host, path)
		var ours, theirs, ratios []float64
		for i := range rounds {
			route("add")
			theirs = append(theirs, transfer(t, a, b, length))
			route("delete")
			ours = append(ours, transfer(t, a, b, length))
			ratios = append(ratios, ours[i]/theirs[i])
		}
		rows = append(rows, []string{path, fmt.Sprintf("%.0f", median(ours)), fmt.Sprintf("%.0f", median(theirs)), fmt.Sprintf("%.2f", median(ratios))})
	}
	for _, h := range []*lab.Host{a.Host, b.Host, server.Host} {
		h.PowerOff()
	}
	return rows
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func startEnd(t lab.T, l *lab.Lab, server *lab.Server, name string) *end {
	e := &end{Host: l.NodeHost(t, name)}
	e.dropDirect(t, "ip6tables") // so that both carriers use IPv4
	e.StartAgent(t, server, "--debug=false", "--disable-kube-proxy")
	server.WaitKubectl(t, name, "get", "node", name)
	server.Apply(t, fmt.Sprintf(podSpec, name, lab.BusyboxImage))
	server.WaitKubectl(t, "Running", "get", "pod", name)
	e.podIP = server.WaitKubectl(t, ".", "get", "pod", name, "--output=jsonpath={.status.podIP}")
	networks, err := filepath.Glob(e.Path("/run/postern/????????/containerd/*/netns/*"))
	if len(networks) != 1 {
		t.Fatalf("the pods on %s have the networks %v (%v)", name, networks, err)
	}
	e.podNetwork = networks[0]
	e.key, err = ecdh.X25519().GenerateKey(rand.Reader)
	check(t, err)
	return e
}

func (e *end) dropDirect(t lab.T, program string) {
	e.Run(t, program, "-I", "INPUT", "-p", "udp", "--dport", "51820", "-j", "DROP").OK(t)
}

func (e *end) startStock(t lab.T, peer *end) {
	e.Start(t, stock.Path(t), "--foreground", stockLink)
	var control net.Conn
	lab.Eventually(t, "wireguard-go's socket", func() (err error) {
		control, err = net.Dial("unix", e.Path("/run/wireguard/"+stockLink+".sock"))
		return err
	})
	defer control.Close()
	_, err := fmt.Fprintf(control, "set=1\nprivate_key=%x\nlisten_port=%d\npublic_key=%x\nendpoint=%s\nallowed_ip=%s/32\n\n",
		e.key.Bytes(), stockPort, peer.key.PublicKey().Bytes(), peer.Address(stockPort), peer.podIP)
	check(t, err)
	if answer, _ := bufio.NewReader(control).ReadString('\n'); answer != "errno=0\n" {
		t.Fatalf("wireguard-go answers %q", answer)
	}
	e.Run(t, "ip", "link", "set", stockLink, "up").OK(t)
}

// inPod runs work in the pod's network, where the sockets that it opens stay.
func (e *end) inPod(t lab.T, work func() error) {
	namespace, err := os.Open(e.podNetwork)
	check(t, err)
	defer namespace.Close()
	// The thread of InNetwork ends with the call.
	check(t, e.InNetwork(func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return work()
	}))
}

// transfer returns the megabytes a second that arrive.
func transfer(t lab.T, from, to *end, length time.Duration) float64 {
	var listener net.Listener
	var sender net.Conn
	to.inPod(t, func() (err error) {
		listener, err = net.Listen("tcp", to.podIP+":0")
		return err
	})
	defer listener.Close()
	from.inPod(t, func() (err error) {
		sender, err = net.DialTimeout("tcp", listener.Addr().String(), lab.WaitLimit)
		return err
	})
	defer sender.Close()
	receiver, err := listener.Accept()
	check(t, err)
	defer receiver.Close()
	go func() {
		for block, err := make([]byte, 256<<10), error(nil); err == nil; {
			_, err = sender.Write(block)
		}
	}()
	check(t, receiver.SetReadDeadline(time.Now().Add(length)))
	total := 0
	for block := make([]byte, 256<<10); err == nil; {
		var size int
		size, err = receiver.Read(block)
		total += size
	}
	if !os.IsTimeout(err) {
		check(t, err)
	}
	return float64(total) / 1e6 / length.Seconds()
}
