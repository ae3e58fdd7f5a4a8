// Package mesh carries pod traffic between nodes through wireguard-go. It sets a peer
// up at the first packet for it, finds the best path to it, and drops it when idle.
//
// Packets flow from link through wireguard-go to bind, and back. One loop owns
// everything else: for each peer in use a session, whose finder chooses the path.
package mesh

import "net/netip"

// Port is the UDP port of every node, as in k3s.
const Port = 51820

// A Path is the way that a peer's packets take. It is zero while none works.
type Path struct {
	// Address is set for a direct path, and Server for a relayed one.
	Address netip.AddrPort
	Server  string
}

// Works reports whether there is a path.
func (p Path) Works() bool { return p != Path{} }

func (p Path) String() string {
	switch {
	case p.Address.IsValid():
		return "direct to " + p.Address.String()
	case p.Server != "":
		return "relayed by " + p.Server
	}
	return "none"
}

// A State describes a peer that has a session.
type State struct {
	Node string
	Path Path
	// Unreachable means that there is traffic for the peer, and no path has worked for a while.
	Unreachable bool
}
