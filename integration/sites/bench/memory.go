//go:build linux

package main

import (
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/integration/lab"
)

const (
	activePeers = 10
	knownPeers  = 1000
	metricsAt   = "127.0.0.1:9100"
)

// memory starts one agent twice: in a cluster of its active peers, and after the others have joined.
func memory(t lab.T) [][]string {
	l := lab.New(t)
	server := l.Host(t, "server").StartServer(t, wireGuard, "--disable-agent", "--disable-scheduler", "--disable-controller-manager",
		"--disable=coredns", "--debug=false", "--cluster-cidr=10.40.0.0/13", "--service-cidr=10.96.0.0/16")
	// With no runtime, a node runs its pod network and nothing else.
	start := func(name string, args ...string) (*lab.Host, *lab.Agent) {
		h := l.NodeHost(t, name)
		node := h.StartAgent(t, server, append(args, "--container-runtime-endpoint=/run/none.sock")...)
		node.WaitReady(t)
		server.StandInNode(t, h)
		return h, node
	}
	host, measured := start("measured", "--metrics-address="+metricsAt, "--enable-pprof")
	var active []*lab.Host
	for i := range activePeers {
		h, _ := start(fmt.Sprint("active-", i))
		active = append(active, h)
	}
	measure := func(known int) (heap, resident float64) {
		measured.Stop(t)
		measured.Restart(t)
		lab.Eventually(t, "the agent to know its peers", func() error {
			if status := host.Postern(t, "status").Output(); !strings.Contains(status, fmt.Sprintf(" %d other nodes", known)) {
				return fmt.Errorf("its status is:\n%s", status)
			}
			return nil
		})
		for _, peer := range active {
			waitPath(t, host, peer, "direct")
		}
		_, err := host.Get("http://" + metricsAt + "/debug/pprof/heap?gc=1")
		check(t, err)
		page, err := host.Get("http://" + metricsAt + "/metrics")
		check(t, err)
		return mebibytes(t, page, "go_memstats_heap_inuse_bytes") + mebibytes(t, page, "go_memstats_stack_inuse_bytes"), mebibytes(t, page, "process_resident_memory_bytes")
	}
	fewHeap, fewResident := measure(activePeers)
	joinIdle(t, server, knownPeers-activePeers)
	manyHeap, manyResident := measure(knownPeers)
	row := func(name string, heap, resident float64) []string {
		return []string{name, fmt.Sprintf("%.1f", heap), fmt.Sprintf("%.1f", resident)}
	}
	return [][]string{
		{"An agent with 10 active peers", "Heap and stacks, MiB", "Resident, MiB"},
		row("that knows only those", fewHeap, fewResident),
		row("that knows 1,000", manyHeap, manyResident),
		row("difference", manyHeap-fewHeap, manyResident-fewResident),
	}
}

func mebibytes(t lab.T, page, metric string) float64 {
	_, rest, _ := strings.Cut(page, "\n"+metric+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	check(t, err)
	return value / (1 << 20)
}

// joinIdle adds nodes that join as an agent does, each with its own key, and are never heard of again.
func joinIdle(t lab.T, server *lab.Server, count int) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	go lab.Relay(listener, func() (net.Conn, error) {
		return server.Host.DialContext(t.Context(), "tcp", server.Host.Address(6443))
	})
	options := agent.Options{Seed: listener.Addr().String()}
	options.Token, err = token.Parse(server.AgentToken(t))
	check(t, err)
	nodes := server.Client(t).CoreV1().Nodes()
	for i := range count {
		self := nodeinfo.Description{Name: fmt.Sprintf("shop-%04d.example.test", i), InternalIPs: []netip.Addr{netip.MustParseAddr("192.168.1.10")}}
		node, err := agent.NewNode(options, datadir.Dir(filepath.Join(server.Host.Dir, self.Name)), self, slog.New(slog.DiscardHandler))
		check(t, err)
		check(t, node.Start(t.Context()))
		cidr := fmt.Sprintf("10.%d.%d.0/24", 44+i/256, i%256)
		_, err = nodes.Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: self.Name}, Spec: corev1.NodeSpec{PodCIDR: cidr, PodCIDRs: []string{cidr}},
		}, metav1.CreateOptions{})
		check(t, err)
	}
}
