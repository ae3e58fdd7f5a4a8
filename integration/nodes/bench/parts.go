//go:build linux

package main

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/prometheus/procfs"

	"github.com/postern-project/postern/integration/lab"
)

// A part is a row of the table.
type part string

const (
	tunnels   part = "Tunnels"
	peers     part = "List of peers"
	kubelet   part = "API: the kubelet"
	kubeProxy part = "API: kube-proxy"
	agent     part = "API: the agent"
	pings     part = "Pings of other nodes"
	other     part = "API probes, and all else"
)

var parts = []part{tunnels, peers, kubelet, kubeProxy, agent, pings, other}

// byPart sums the bytes of each part since the capture's last reset.
func byPart(t lab.T, c *capture, node *lab.Host) map[part]int {
	flows, owners := c.take(), portOwners(t, node)
	// Of the connections to the supervisors, the tunnels are those with most packets, by their heartbeats.
	slices.SortFunc(flows, func(a, b flow) int { return b.packets - a.packets })
	sums, sessions := map[part]int{}, 0
	for _, f := range flows {
		owner := other
		switch port, local := c.origin(f); {
		case f.port == 0:
			owner = pings
		case f.supervisor && sessions < *servers:
			owner, sessions = tunnels, sessions+1
		case f.supervisor:
			owner = peers
		case local && owners[port] != "":
			owner = owners[port]
		}
		sums[owner] += f.bytes
	}
	return sums
}

// portOwners tells which program has each of the node's open TCP ports.
func portOwners(t lab.T, node *lab.Host) map[uint16]part {
	owners := map[uint16]part{}
	for program, owner := range map[string]part{"kubelet": kubelet, "kube-proxy": kubeProxy, filepath.Base(node.Build.Path(t)): agent} {
		pids := node.Processes(t, program)
		if len(pids) != 1 {
			t.Fatalf("%s runs %d of %s", node.Name, len(pids), program)
		}
		process, err := procfs.NewProc(pids[0])
		check(t, err)
		files, err := process.FileDescriptorTargets()
		check(t, err)
		view, err := procfs.NewFS(fmt.Sprint("/proc/", pids[0]))
		check(t, err)
		sockets, err := view.NetTCP()
		check(t, err)
		for _, socket := range sockets {
			if slices.Contains(files, fmt.Sprintf("socket:[%d]", socket.Inode)) {
				owners[uint16(socket.LocalPort)] = owner
			}
		}
	}
	return owners
}
