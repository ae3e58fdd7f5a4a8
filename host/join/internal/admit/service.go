// Package admit gives nodes their names and certificates, and says which node a request comes from.
package admit

import (
	"crypto"
	"crypto/x509"
	"encoding/json"
	"log/slog"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/denylist"
	"github.com/postern-project/postern/host/join/internal/tokens"
	"github.com/postern-project/postern/host/join/internal/wire"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/supervisor"
)

// minPassword keeps a node from guarding its name with a password that others could guess.
const minPassword = 16

// Service serves the routes by which nodes join.
type Service struct {
	gate        *Gate
	authorities *pki.Authorities
	servers     wire.Servers
	cluster     wire.Cluster
	lifetime    time.Duration
	log         *slog.Logger
}

// NewService returns a Service for the cluster that cfg describes.
func NewService(cfg *config.Config, gate *Gate, authorities *pki.Authorities, servers wire.Servers, log *slog.Logger) *Service {
	return &Service{
		gate: gate, authorities: authorities, servers: servers, lifetime: cfg.CertificateLifetime, log: log,
		cluster: wire.Cluster{
			ClusterCIDR: cfg.ClusterCIDR, ServiceCIDR: cfg.ServiceCIDR, ClusterDNS: cfg.ClusterDNS,
			ClusterDomain: cfg.ClusterDomain, FlannelBackend: cfg.FlannelBackend,
		},
	}
}

// Routes returns the supervisor's routes.
func (s *Service) Routes() []supervisor.Route {
	return []supervisor.Route{
		s.gate.CARoute(s.authorities.Server.PEM),
		{Pattern: "POST " + wire.JoinPath, Handler: tokens.Handle(s.gate.TokenGate, s.serveJoin)},
		{Pattern: "GET " + wire.ServersPath, Handler: tokens.Handle(s.gate.TokenGate, s.serveServers)},
	}
}

func (s *Service) serveServers(w http.ResponseWriter, r *http.Request) error {
	if _, err := s.gate.Node(r); err != nil {
		return err
	}
	writeJSON(w, s.servers.Live())
	return nil
}

func (s *Service) serveJoin(w http.ResponseWriter, r *http.Request) error {
	by, bearer, err := s.credential(r)
	if err != nil {
		return err
	}
	var request wire.Request
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, wire.MaxBody)).Decode(&request); err != nil {
		return wire.Refuse(http.StatusBadRequest, "the join request cannot be read: %v", err)
	}
	if err := request.Node.Validate(); err != nil {
		return wire.Refuse(http.StatusBadRequest, "%v", err)
	}
	if len(request.Password) < minPassword {
		return wire.Refuse(http.StatusBadRequest, "the node password has fewer than %d bytes; delete agent/node-password to have a new one made", minPassword)
	}
	keys := map[wire.Purpose]crypto.PublicKey{}
	for purpose, der := range request.Keys {
		if keys[purpose], err = x509.ParsePKIXPublicKey(der); err != nil {
			return wire.Refuse(http.StatusBadRequest, "the %.40q key cannot be read: %v", purpose, err)
		}
	}
	record, err := s.gate.registry.admit(r.Context(), request, by, func() error {
		return tokens.Spend(r.Context(), s.gate.TokenGate, bearer, request)
	})
	if err != nil {
		return err
	}
	certificates, err := s.issue(record, keys)
	if err != nil {
		return err
	}
	if by.nodeID == "" {
		s.log.Info("Node joined by token", "node", request.Node.Name, "from", r.RemoteAddr)
	}
	writeJSON(w, wire.Grant{
		Certificates: certificates, ClientCA: string(s.authorities.Client.PEM),
		Cluster: s.cluster, Self: s.servers.Self(), Servers: s.servers.Live(),
	})
	return nil
}

func (s *Service) credential(r *http.Request) (credential, tokens.Bearer, error) {
	if _, _, hasToken := r.BasicAuth(); hasToken || len(r.TLS.PeerCertificates) == 0 {
		bearer, err := tokens.Identify(s.gate.TokenGate, r)
		return credential{serverToken: bearer.Server, tokenID: bearer.ID}, bearer, err
	}
	node, err := s.gate.certified(r)
	return credential{nodeID: node.SerialNumber}, tokens.Bearer{}, err
}

// issue signs each key whose purpose is known, so that a newer node can join an older server.
func (s *Service) issue(record Record, keys map[wire.Purpose]crypto.PublicKey) (map[wire.Purpose]string, error) {
	certificates := map[wire.Purpose]string{}
	for purpose, key := range keys {
		ca, spec := s.profile(purpose, record)
		if ca == nil {
			continue
		}
		spec.Lifetime = s.lifetime
		cert, err := ca.Sign(key, spec)
		if err != nil {
			return nil, wire.Refuse(http.StatusBadRequest, "%v", err)
		}
		certificates[purpose] = string(cert)
	}
	return certificates, nil
}

func (s *Service) profile(purpose wire.Purpose, record Record) (*pki.CA, pki.Spec) {
	node := record.Node
	own := denylist.Groups(node.Name, record.Epoch)
	user, groups := "system:node:"+node.Name, []string{"system:nodes"}
	switch purpose {
	case wire.ForAgent:
		return s.authorities.Agent, pki.Spec{CommonName: node.Name, Organizations: own, Serial: record.ID, Client: true}
	case wire.ForKubeletClient:
		return s.authorities.Client, pki.Spec{CommonName: user, Organizations: append(groups, own...), Client: true}
	case wire.ForKubeProxy:
		return s.authorities.Client, pki.Spec{CommonName: "system:kube-proxy", Organizations: own, Client: true}
	case wire.ForKubeletServing:
		hosts := append(node.Names(), "localhost", "127.0.0.1", "::1", routes.Alias(node.Name).String())
		for _, ip := range node.IPs() {
			hosts = append(hosts, ip.String())
		}
		return s.authorities.NodeServing, pki.Spec{CommonName: user, Organizations: groups, Hosts: hosts, Server: true}
	}
	return nil, pki.Spec{}
}

func writeJSON[T wire.Grant | []wire.Server](w http.ResponseWriter, value T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value)
}
