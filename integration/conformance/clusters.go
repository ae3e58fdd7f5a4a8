//go:build linux

package main

import "github.com/postern-project/postern/integration/lab"

var serverArgs = []string{"--disable-agent", "--egress-selector-mode=pod", "--debug=false"}

// startCutOffNodes makes two nodes that reach each other, and a server that can dial neither.
func startCutOffNodes(t lab.T) (server *lab.Server, nodes []*lab.Host) {
	l := lab.New(t)
	server = l.Host(t, "server").StartServer(t, serverArgs...)
	for _, name := range []string{"node-1", "node-2"} {
		h := l.NodeHost(t, name)
		h.CutOff(t, server.Host)
		startNode(t, h, server)
		nodes = append(nodes, h)
	}
	return server, nodes
}

// startTwoShops makes two nodes with one LAN address, each behind its own NAT. One has no UDP, so a server relays.
func startTwoShops(t lab.T) (server *lab.Server, nodes []*lab.Host) {
	l := lab.New(t)
	server = l.Host(t, "server").StartServer(t, append(serverArgs, "--flannel-backend=wireguard-native")...)
	for name, nat := range map[string]lab.NAT{"shop-1": lab.PortPreserving, "shop-2": lab.NoUDP} {
		h := l.Site(t, name, nat).NodeHost(t, name)
		startNode(t, h, server)
		nodes = append(nodes, h)
	}
	return server, nodes
}

func startNode(t lab.T, h *lab.Host, server *lab.Server) {
	for _, image := range images(t) {
		image.AddTo(t, h)
	}
	h.StartAgent(t, server, "--debug=false")
}
