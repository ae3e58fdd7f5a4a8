package join

import (
	"crypto"
	"crypto/x509"
	"encoding/json"
	"log/slog"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
)

// minPassword keeps a node from guarding its name with a password that others could guess.
const minPassword = 16

// Desk serves the routes by which nodes join.
type Desk struct {
	gate        *Gate
	authorities *pki.Authorities
	servers     Servers
	cluster     Cluster
	lifetime    time.Duration
	log         *slog.Logger
}

// NewDesk returns a Desk for the cluster that cfg describes.
func NewDesk(cfg *config.Config, gate *Gate, authorities *pki.Authorities, servers Servers, log *slog.Logger) *Desk {
	return &Desk{
		gate: gate, authorities: authorities, servers: servers, lifetime: cfg.CertificateLifetime, log: log,
		cluster: Cluster{cfg.ClusterCIDR, cfg.ServiceCIDR, cfg.ClusterDNS, cfg.ClusterDomain, cfg.FlannelBackend},
	}
}

// Routes returns the supervisor's routes.
func (d *Desk) Routes() []supervisor.Route {
	return []supervisor.Route{
		d.gate.CARoute(d.authorities.Server.PEM),
		{Pattern: "POST " + JoinPath, Handler: d.gate.handle(d.serveJoin)},
		{Pattern: "GET " + ServersPath, Handler: d.gate.handle(d.serveServers)},
	}
}

func (d *Desk) serveServers(w http.ResponseWriter, r *http.Request) error {
	if _, err := d.gate.Node(r); err != nil {
		return err
	}
	writeJSON(w, d.servers.Live())
	return nil
}

func (d *Desk) serveJoin(w http.ResponseWriter, r *http.Request) error {
	by, err := d.credential(r)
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
	if len(request.Password) < minPassword {
		return refuse(http.StatusBadRequest, "the node password has fewer than %d bytes; delete agent/node-password to have a new one made", minPassword)
	}
	keys := map[Purpose]crypto.PublicKey{}
	for purpose, der := range request.Keys {
		if keys[purpose], err = x509.ParsePKIXPublicKey(der); err != nil {
			return refuse(http.StatusBadRequest, "the %.40q key cannot be read: %v", purpose, err)
		}
	}
	id, err := d.gate.registry.admit(r.Context(), request, by)
	if err != nil {
		return err
	}
	certificates, err := d.issue(request.Node, id, keys)
	if err != nil {
		return err
	}
	if by.nodeID == "" {
		d.log.Info("Node joined by token", "node", request.Node.Name, "from", r.RemoteAddr)
	}
	writeJSON(w, Grant{certificates, string(d.authorities.Client.PEM), d.cluster, d.servers.Self(), d.servers.Live()})
	return nil
}

func (d *Desk) credential(r *http.Request) (credential, error) {
	if _, _, hasToken := r.BasicAuth(); hasToken || len(r.TLS.PeerCertificates) == 0 {
		return d.gate.token(r)
	}
	cert, err := d.gate.certificate(r)
	if err != nil {
		return credential{}, err
	}
	return credential{nodeID: cert.Subject.SerialNumber}, nil
}

// issue signs each key whose purpose is known, so that a newer node can join an older server.
func (d *Desk) issue(node nodeinfo.Description, id string, keys map[Purpose]crypto.PublicKey) (map[Purpose]string, error) {
	certificates := map[Purpose]string{}
	for purpose, key := range keys {
		ca, spec := d.profile(purpose, node, id)
		if ca == nil {
			continue
		}
		spec.Lifetime = d.lifetime
		cert, err := ca.Sign(key, spec)
		if err != nil {
			return nil, refuse(http.StatusBadRequest, "%v", err)
		}
		certificates[purpose] = string(cert)
	}
	return certificates, nil
}

func (d *Desk) profile(purpose Purpose, node nodeinfo.Description, id string) (*pki.CA, pki.Spec) {
	user, groups := "system:node:"+node.Name, []string{"system:nodes"}
	switch purpose {
	case ForAgent:
		return d.authorities.Agent, pki.Spec{CommonName: node.Name, Serial: id, Client: true}
	case ForKubeletClient:
		return d.authorities.Client, pki.Spec{CommonName: user, Organizations: groups, Client: true}
	case ForKubeProxy:
		return d.authorities.Client, pki.Spec{CommonName: "system:kube-proxy", Client: true}
	case ForKubeletServing:
		hosts := append(node.Names(), "localhost", "127.0.0.1", "::1")
		for _, ip := range node.IPs() {
			hosts = append(hosts, ip.String())
		}
		return d.authorities.NodeServing, pki.Spec{CommonName: user, Organizations: groups, Hosts: hosts, Server: true}
	}
	return nil, pki.Spec{}
}

func writeJSON[T Grant | []Server](w http.ResponseWriter, value T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value)
}
