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
	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/join/internal/client"
	"github.com/postern-project/postern/host/join/internal/revoke"
	"github.com/postern-project/postern/host/join/internal/tokens"
	"github.com/postern-project/postern/host/join/internal/wire"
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
	NodeInfo   = revoke.NodeInfo
	Revocation = revoke.Revocation
	// Deprecated: use Service.
	Desk = Service
)

// The functions of each job, and the error for a server that is not the cluster's.
var (
	Check, Final, TunnelServers      = wire.Check, wire.Final, wire.TunnelServers
	Address, TLSConfig, ErrUntrusted = client.Address, client.TLSConfig, client.ErrUntrusted
	NewClient, Learn                 = client.New, client.Learn
	NewTokens, NewTokenGate          = tokens.NewTokens, tokens.NewTokenGate
	NewRegistry, NewGate, NewService = admit.NewRegistry, admit.NewGate, admit.NewService
	// Deprecated: use NewService.
	NewDesk = admit.NewService
)
