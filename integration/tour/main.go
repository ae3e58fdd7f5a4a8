//go:build linux

// Command tour is `make run`: it starts a small cluster in the lab, shows
// kubectl reaching a pod that the server cannot and, as root, two shops behind
// NAT reaching each other, and hands the cluster over.
package main

import (
	"flag"
	"fmt"
	"net"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/postern-project/postern/integration/lab"
)

const podName = "web"

func main() {
	once := flag.Bool("once", false, "exit after the tour")
	flag.Parse()
	lab.Program(func(t lab.T) {
		tour := start(t)
		tour.show()
		if !*once {
			tour.handOver()
		}
	}, door, lab.NodeTools)
}

type tour struct {
	t      lab.T
	server *lab.Server
	edge   *lab.Host
	// real says that the pod is a container under a kubelet, and not a stand-in.
	real bool
	// other is the node of otherShop. Both are nil unless the pods are real.
	other     *lab.Host
	otherShop *lab.Site
}

func start(t lab.T) *tour {
	l := lab.New(t)
	tour := &tour{t: t, real: lab.NodeTools.Err() == nil}
	host := l.Host(t, "server")
	heading("Starting a server at %s. It is not a node, and has no route to any pod.", host.IP)
	tour.server = host.StartServer(t, "--disable-agent", "--egress-selector-mode=pod", "--flannel-backend=wireguard-native", "--plugins-dir="+filepath.Join(lab.Checkout(), "plugins"))
	tour.server.WaitReady(t)

	if tour.real {
		tour.startShops(l)
		return tour
	}
	tour.edge = l.Host(t, "edge")
	tour.edge.CutOff(t)
	heading("Joining the node edge at %s. It drops every inbound connection, as if behind NAT.", tour.edge.IP)
	tour.startStandInPod()
	return tour
}

func (r *tour) show() {
	r.kubectl("get", "nodes")
	r.kubectl("get", "pods", "--output=wide")

	ip := r.server.Kubectl(r.t, "get", "pod", podName, "--output=jsonpath={.status.podIP}").OK(r.t)
	address := net.JoinHostPort(ip, strconv.Itoa(lab.PodPort))
	heading("The server's host cannot reach the pod by itself:")
	_, err := r.server.Host.Get("http://" + address)
	if err == nil {
		r.t.Fatalf("the server reached %s without the tunnel", address)
	}
	fmt.Println(err)

	heading("kubectl can, through the API server:")
	log := r.server.Log().FromNow()
	r.kubectl("get", "--raw", fmt.Sprintf("/api/v1/namespaces/default/pods/%s:%d/proxy/", podName, lab.PodPort))

	heading("A WASM policy sent that connection down the tunnel that %s had dialled outward:", r.edge.Name)
	fmt.Println(log.Wait(r.t, address, "via Session to "+r.edge.Name))
	explain := []string{"explain", fmt.Sprintf("pod/default/%s:%d", podName, lab.PodPort)}
	fmt.Printf("\n$ postern %s\n%s", strings.Join(explain, " "), r.server.Host.Postern(r.t, explain...).OK(r.t))

	if r.real {
		heading("The kubelet is reached the same way:")
		r.kubectl("logs", podName)
		r.kubectl("exec", podName, "--", "ip", "-4", "-oneline", "address", "show", "eth0")
		r.showShops()
	}
}

func (r *tour) kubectl(args ...string) {
	fmt.Printf("\n$ kubectl %s\n", strings.Join(args, " "))
	fmt.Print(r.server.Kubectl(r.t, args...).OK(r.t))
}

func heading(format string, args ...any) { fmt.Printf("\n== "+format+"\n", args...) }
