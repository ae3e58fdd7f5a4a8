//go:build linux

package main

import (
	"fmt"
	"strings"

	"github.com/postern-project/postern/integration/lab"
)

// otherPod runs in the second shop.
const otherPod = "till"

const serviceManifest = `---
apiVersion: v1
kind: Service
metadata: {name: %s}
spec: {selector: {app: %[1]s}, ports: [{port: 80, targetPort: %d}]}
`

// startShops puts a node in each of two shops, and a pod on each node.
func (r *tour) startShops(l *lab.Lab) {
	first, second := l.Site(r.t, "shop-1", lab.PortPreserving), l.Site(r.t, "shop-2", lab.NoUDP)
	r.edge, r.other, r.otherShop = first.NodeHost(r.t, "shop-1"), second.NodeHost(r.t, "shop-2"), second
	heading("Joining two shops, each behind its own NAT. Both nodes have the address %s, and the router of shop-2 drops all UDP.", r.edge.IP)
	r.edge.StartAgent(r.t, r.server)
	r.other.StartAgent(r.t, r.server)
	fmt.Println("Waiting for their kubelets to run a pod each.")
	for pod, node := range map[string]string{podName: r.edge.Name, otherPod: r.other.Name} {
		r.server.WaitKubectl(r.t, node, "get", "node", node)
		r.server.Apply(r.t, fmt.Sprintf(manifest, pod, lab.BusyboxImage, lab.PodPort, node)+fmt.Sprintf(serviceManifest, pod, lab.PodPort))
	}
	for _, pod := range []string{podName, otherPod} {
		r.server.WaitKubectl(r.t, "True", "get", "pod", pod, `--output=jsonpath={.status.conditions[?(@.type=="Ready")].status}`)
	}
}

func (r *tour) showShops() {
	heading("Pods in the two shops reach each other by name, through WireGuard:")
	for _, pair := range [][2]string{{podName, otherPod}, {otherPod, podName}} {
		fetch := []string{"exec", pair[0], "--", "wget", "-qO-", "http://" + pair[1]}
		r.server.WaitKubectl(r.t, "Hello", fetch...) // CoreDNS may still be starting
		r.kubectl(fetch...)
	}
	heading("With no UDP between them, the server relays packets that it cannot read:")
	r.ping("relayed")
	heading("Once the router of shop-2 lets UDP out, the nodes punch through both NATs:")
	r.otherShop.SetNAT(r.t, lab.PortPreserving)
	r.ping("direct")
}

func (r *tour) ping(path string) {
	lab.Eventually(r.t, "a "+path+" path", func() error {
		answer := r.edge.Postern(r.t, "ping", r.other.Name, "--count=1").Output()
		if !strings.Contains(answer, ": "+path) {
			return fmt.Errorf("ping says: %s", answer)
		}
		fmt.Printf("\n%s$ postern ping %s\n%s", r.edge.Name, r.other.Name, answer)
		return nil
	})
}
