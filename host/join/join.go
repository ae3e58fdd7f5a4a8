// Package join admits nodes to a cluster, and says who a request comes from.
//
// A node first learns the server's certificate authority, which its token
// vouches for. It then trades the token for certificates, and from there on
// needs only those, until its Node is deleted.
//
// Each job has a package under internal, which documents the names below: wire
// (the protocol), client (a node's side), tokens, admit and revoke.
package join

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net/http"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/join/internal/client"
	"github.com/postern-project/postern/host/join/internal/tokens"
	"github.com/postern-project/postern/host/join/internal/wire"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

// Routes, names and limits.
const (
	CAPath, JoinPath, ServersPath       = wire.CAPath, wire.JoinPath, wire.ServersPath
	ServerName                          = wire.ServerName
	ForAgent, ForKubeProxy              = wire.ForAgent, wire.ForKubeProxy
	ForKubeletClient, ForKubeletServing = wire.ForKubeletClient, wire.ForKubeletServing
	MaxNodes, MaxTokens, MaxDescription = admit.MaxNodes, tokens.MaxTokens, tokens.MaxDescription
)

// The types of each job.
type (
	Purpose    = wire.Purpose
	Request    = wire.Request
	Grant      = wire.Grant
	Cluster    = wire.Cluster
	Server     = wire.Server
	Servers    = wire.Servers
	Refusal    = wire.Refusal
	Client     = client.Client
	Tokens     = tokens.Tokens
	TokenGate  = tokens.TokenGate
	TokenInfo  = tokens.TokenInfo
	TokenOrder = tokens.TokenOrder
	NewToken   = tokens.NewToken
	Registry   = admit.Registry
	Gate       = admit.Gate
	Service    = admit.Service
	// Deprecated: use Service.
	Desk = Service
)

// ErrUntrusted means that a server's certificate is not from the expected authority.
var ErrUntrusted = client.ErrUntrusted

// Final reports whether err will stay the same until an operator acts.
func Final(err error) bool { return wire.Final(err) }

// Check returns nil for a 2xx answer. Otherwise it closes the answer and returns a *Refusal.
func Check(response *http.Response) error { return wire.Check(response) }

// TunnelServers returns servers as the tunnel knows them.
func TunnelServers(servers []Server) []tunnel.ServerInfo { return wire.TunnelServers(servers) }

// Address returns the host and port in a server's URL.
func Address(serverURL string) (string, error) { return client.Address(serverURL) }

// TLSConfig trusts the supervisors under ca. Certificate may be nil.
func TLSConfig(ca []byte, cert *tls.Certificate) *tls.Config { return client.TLSConfig(ca, cert) }

// NewClient returns a Client that proves itself with a node's certificate.
func NewClient(address string, ca []byte, cert *tls.Certificate) *Client {
	return client.New(address, ca, cert)
}

// Learn returns a Client that proves itself with the token, once that has vouched for the server.
func Learn(ctx context.Context, serverURL string, t token.Token) (*Client, error) {
	return client.Learn(ctx, serverURL, t)
}

// NewTokens returns Tokens on the datastore's client.
func NewTokens(etcd *clientv3.Client, authorities *pki.Authorities, log *slog.Logger) *Tokens {
	return tokens.NewTokens(etcd, authorities, log)
}

// NewTokenGate returns a TokenGate that takes the two secrets, and the expiring tokens unless they are nil.
func NewTokenGate(secrets token.Secrets, expiring *Tokens, log *slog.Logger) *TokenGate {
	return tokens.NewTokenGate(secrets, expiring, log)
}

// NewRegistry returns a Registry on the datastore's client.
func NewRegistry(etcd *clientv3.Client, log *slog.Logger) *Registry {
	return admit.NewRegistry(etcd, log)
}

// NewGate returns a Gate that takes the cluster's certificates and tokens.
func NewGate(authorities *pki.Authorities, secrets token.Secrets, registry *Registry, expiring *Tokens, log *slog.Logger) *Gate {
	return admit.NewGate(authorities, secrets, registry, expiring, log)
}

// NewService returns the Service by which nodes join the cluster that cfg describes.
func NewService(cfg *config.Config, gate *Gate, authorities *pki.Authorities, servers Servers, log *slog.Logger) *Service {
	return admit.NewService(cfg, gate, authorities, servers, log)
}

// Deprecated: use NewService.
func NewDesk(cfg *config.Config, gate *Gate, authorities *pki.Authorities, servers Servers, log *slog.Logger) *Service {
	return NewService(cfg, gate, authorities, servers, log)
}
