//go:build !tunnelonly

package join

import (
	"crypto"
	"crypto/x509"
	"encoding/json"
	"log/slog"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/denylist"
	"github.com/postern-project/postern/host/join/internal/admit"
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
	servers     Servers
	cluster     Cluster
	lifetime    time.Duration
	log         *slog.Logger
}

// NewService returns a Service for the cluster that cfg describes.
func NewService(cfg *config.Config, gate *Gate, authorities *pki.Authorities, servers Servers, log *slog.Logger) *Service {
	return &Service{
		gate: gate, authorities: authorities, servers: servers, lifetime: cfg.CertificateLifetime, log: log,
		cluster: Cluster{
			ClusterCIDR: cfg.ClusterCIDR, ServiceCIDR: cfg.ServiceCIDR, ClusterDNS: cfg.ClusterDNS,
			ClusterDomain: cfg.ClusterDomain, FlannelBackend: cfg.FlannelBackend,
			SystemDefaultRegistry: cfg.SystemDefaultRegistry, EmbeddedRegistry: cfg.EmbeddedRegistry,
		},
	}
}

// Deprecated: use Service.
type Desk = Service

// Deprecated: use NewService.
func NewDesk(cfg *config.Config, gate *Gate, authorities *pki.Authorities, servers Servers, log *slog.Logger) *Service {
	return NewService(cfg, gate, authorities, servers, log)
}

// Routes returns the supervisor's routes.
func (s *Service) Routes() []supervisor.Route {
	return []supervisor.Route{
		{Pattern: "GET " + CAPath, Handler: s.gate.handle(s.serveCA)},
		{Pattern: "POST " + JoinPath, Handler: s.gate.handle(s.serveJoin)},
		{Pattern: "GET " + ServersPath, Handler: s.gate.handle(s.serveServers)},
	}
}

// serveCA may answer with a former CA: the server's chain leads back to it.
func (s *Service) serveCA(w http.ResponseWriter, r *http.Request) error {
	return s.gate.serveCA(w, r, s.authorities.ServerCAFor(r.Header.Get(pinHeader)))
}

func (s *Service) serveServers(w http.ResponseWriter, r *http.Request) error {
	if _, err := s.gate.Node(r); err != nil {
		return err
	}
	writeJSON(w, s.servers.Live())
	return nil
}

func (s *Service) serveJoin(w http.ResponseWriter, r *http.Request) error {
	by, err := s.credential(r)
	if err != nil {
		return err
	}
	var request Request
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBody)).Decode(&request); err != nil {
		return refuse(http.StatusBadRequest, "the join request cannot be read: %v", err)
	}
	if err := request.Node.Validate(); err != nil {
		return refuse(http.StatusBadRequest, "%v", err)
	}
	// Such an agent would take the backend for host-gw, and send pods' packets in the clear.
	if s.cluster.FlannelBackend == "wireguard-native" && !request.Node.TunnelOnly && len(request.Node.WireGuardKey) == 0 {
		return refuse(http.StatusForbidden, "this agent is too old for flannel-backend wireguard-native; upgrade postern on %s", request.Node.Name)
	}
	if len(request.Password) < minPassword {
		return refuse(http.StatusBadRequest, "the node password has fewer than %d bytes; delete agent/node-password to have a new one made", minPassword)
	}
	keys := map[Purpose]crypto.PublicKey{}
	for purpose, der := range request.Keys {
		if keys[purpose], err = x509.ParsePKIXPublicKey(der); err != nil {
			return refuse(http.StatusBadRequest, "the %.40q key cannot be read: %v", purpose, err)
		}
	}
	// Read before anything is signed, and from etcd itself, so that the Grant is never behind what it says or what the node was told.
	rotation, err := s.gate.registry.nodes.Rotation.Fetch(r.Context())
	if err != nil {
		return err
	}
	claim := admit.Claim{
		Node: request.Node, Password: request.Password, Server: request.Server,
		NodeID: by.nodeID, TokenID: by.tokenID, ServerToken: by.serverToken, OldCA: by.oldCA,
		CAStep: request.CAStep, ClusterStep: rotation.Value.Nodes,
	}
	record, err := s.gate.registry.nodes.Admit(r.Context(), claim, func() error { return s.gate.spend(r.Context(), by, request) })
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
	writeJSON(w, Grant{
		Certificates: certificates, ClientCA: string(s.authorities.Client.Current().PEM),
		ServerCA: string(s.authorities.Server.Current().PEM), Pins: s.authorities.Pins(), CAStep: rotation.Value.Nodes,
		Cluster: s.cluster, Self: s.servers.Self(), Servers: s.servers.Live(),
	})
	return nil
}

func (s *Service) credential(r *http.Request) (credential, error) {
	if _, _, hasToken := r.BasicAuth(); hasToken || len(r.TLS.PeerCertificates) == 0 {
		return s.gate.token(r)
	}
	cert := r.TLS.PeerCertificates[0]
	by := credential{nodeID: cert.Subject.SerialNumber, oldCA: cert.CheckSignatureFrom(s.authorities.Agent.Current().Cert) != nil}
	if by.oldCA && by.nodeID != "" && s.authorities.WasAgent(cert) {
		return by, nil // a node that was away; Admit checks its record and its password
	}
	_, err := s.gate.certified(r)
	return by, err
}

// issue signs each key whose purpose is known, so that a newer node can join an older server.
func (s *Service) issue(record admit.Record, keys map[Purpose]crypto.PublicKey) (map[Purpose]string, error) {
	certificates := map[Purpose]string{}
	for purpose, key := range keys {
		ca, spec := s.profile(purpose, record)
		if ca == nil {
			continue
		}
		spec.Lifetime = s.lifetime
		cert, err := ca.Sign(key, spec)
		if err != nil {
			return nil, refuse(http.StatusBadRequest, "%v", err)
		}
		certificates[purpose] = string(cert)
	}
	return certificates, nil
}

func (s *Service) profile(purpose Purpose, record admit.Record) (*pki.CA, pki.Spec) {
	node := record.Node
	own := denylist.Groups(node.Name, record.Epoch)
	user, groups := "system:node:"+node.Name, []string{"system:nodes"}
	switch purpose {
	case ForAgent:
		return s.authorities.Agent, pki.Spec{CommonName: node.Name, Organizations: own, Serial: record.ID, Client: true}
	case ForKubeletClient:
		return s.authorities.Client, pki.Spec{CommonName: user, Organizations: append(groups, own...), Client: true}
	case ForKubeProxy:
		return s.authorities.Client, pki.Spec{CommonName: "system:kube-proxy", Organizations: own, Client: true}
	case ForKubeletServing:
		hosts := append(node.Names(), "localhost", "127.0.0.1", "::1", routes.Alias(node.Name).String())
		for _, ip := range node.IPs() {
			hosts = append(hosts, ip.String())
		}
		return s.authorities.NodeServing, pki.Spec{CommonName: user, Organizations: groups, Hosts: hosts, Server: true}
	}
	return nil, pki.Spec{}
}

func writeJSON[T Grant | []Server](w http.ResponseWriter, value T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value)
}
