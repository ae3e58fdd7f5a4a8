// Package join admits nodes to a cluster, and says who a request comes from.
//
// A node first learns the server's certificate authority, which its token
// vouches for. It then trades the token for certificates, and from there on
// needs only those, until its Node is deleted or it is revoked.
//
// The messages and the node's client are documented in package protocol. Who may have a
// node's name is in internal/admit, and how it is lost in internal/revoke.
package join

import (
	"context"
	"crypto/tls"
	"net/http"

	"github.com/postern-project/postern/host/join/protocol"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

// The constants of package protocol.
const (
	CAPath      = protocol.CAPath
	JoinPath    = protocol.JoinPath
	ServersPath = protocol.ServersPath
	ServerName  = protocol.ServerName

	ForAgent          = protocol.ForAgent
	ForKubeletClient  = protocol.ForKubeletClient
	ForKubeletServing = protocol.ForKubeletServing
	ForKubeProxy      = protocol.ForKubeProxy
)

// The types of package protocol.
type (
	Client  = protocol.Client
	Cluster = protocol.Cluster
	Grant   = protocol.Grant
	Purpose = protocol.Purpose
	Refusal = protocol.Refusal
	Request = protocol.Request
	Server  = protocol.Server
)

// ErrUntrusted is [protocol.ErrUntrusted].
var ErrUntrusted = protocol.ErrUntrusted

// Servers knows the live servers.
type Servers interface {
	Self() Server
	Live() []Server
}

// Address is [protocol.Address].
func Address(serverURL string) (string, error) { return protocol.Address(serverURL) }

// TLSConfig is [protocol.TLSConfig].
func TLSConfig(ca []byte, certificate *tls.Certificate) *tls.Config {
	return protocol.TLSConfig(ca, certificate)
}

// NewClient is [protocol.NewClient].
func NewClient(address string, ca []byte, certificate *tls.Certificate) *Client {
	return protocol.NewClient(address, ca, certificate)
}

// Learn is [protocol.Learn].
func Learn(ctx context.Context, serverURL string, t token.Token) (*Client, error) {
	return protocol.Learn(ctx, serverURL, t)
}

// TunnelServers is [protocol.TunnelServers].
func TunnelServers(servers []Server) []tunnel.ServerInfo { return protocol.TunnelServers(servers) }

// Final is [protocol.Final].
func Final(err error) bool { return protocol.Final(err) }

// Check is [protocol.Check].
func Check(response *http.Response) error { return protocol.Check(response) }
