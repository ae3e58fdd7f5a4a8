package agent

import (
	"crypto/tls"
	"net/netip"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/tunnel"
)

// The pod network makes its own connections to the servers. Call these after Node.Wait.

// Connected lists the servers that have a tunnel from this node, and the address that led to each.
func (l *Link) Connected() []tunnel.ServerInfo { return l.client.Connected() }

// TLSConfig proves this node to a server's supervisor.
func (l *Link) TLSConfig() *tls.Config { return l.node.tlsConfig() }

// LocalAPI returns the loopback address that leads to an API server.
func (l *Link) LocalAPI() netip.AddrPort { return l.localAPI }

// Rejoin has the node join again soon, which tells the servers of it and it of the cluster's settings.
func (l *Link) Rejoin() { background.Wake(l.node.rejected) }
