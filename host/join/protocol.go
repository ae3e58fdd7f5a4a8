// Package join admits nodes to a cluster, and says who a request comes from.
//
// A node first learns the server's certificate authority, which its token
// vouches for. It then trades the token for certificates, and from there on
// needs only those, until its Node is deleted or it is revoked.
//
// The protocol, the client and the tokens each have their files here, since their types are
// released under this name. Who may have a node's name is in internal/admit, and how it is lost in internal/revoke.
//
// The build tag tunnelonly leaves out the server's side, and with it etcd, for postern-agent.
package join

import (
	"net/netip"
	"strings"

	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/tunnel"
)

// The supervisor's routes.
const (
	CAPath      = "/v1-postern/cacerts"
	JoinPath    = "/v1-postern/join"
	ServersPath = "/v1-postern/servers"
)

// ServerName is in every supervisor's certificate, and is what nodes check. So
// any address that leads to a server will do, listed in tls-san or not.
const ServerName = "supervisor.postern.invalid"

const (
	proofHeader = "Postern-Proof"
	// pinHeader asks for the CA file that a token pins, which may be from before a rotation.
	pinHeader = "Postern-Pin"
	// maxBody bounds a request and its answer, in bytes.
	maxBody = 256 << 10
)

// Purpose names one of a node's certificates.
type Purpose string

// A node has a key of its own for each purpose.
const (
	ForAgent          Purpose = "agent"
	ForKubeletClient  Purpose = "kubelet-client"
	ForKubeletServing Purpose = "kubelet-serving"
	ForKubeProxy      Purpose = "kube-proxy"
)

// Request asks for a node's certificates.
type Request struct {
	Node nodeinfo.Description `json:"node"`
	// Password is random, made at the node's first join, and proves its name on later ones.
	Password string `json:"password"`
	// Server is set by a server that joins as a node. It counts only with the server token.
	Server bool `json:"server,omitempty"`
	// Keys are public keys in PKIX form. Private keys never leave the node.
	Keys map[Purpose][]byte `json:"keys"`
	// CAStep is the step that the node's programs run with. It is nil from an agent that cannot follow a rotation of the CAs.
	CAStep *pki.Step `json:"caStep,omitempty"`
}

// Grant answers a Request. Certificates are PEM.
type Grant struct {
	Certificates map[Purpose]string `json:"certificates"`
	ClientCA     string             `json:"clientCA"`
	Cluster      Cluster            `json:"cluster"`
	// Self is the server that answered.
	Self    Server   `json:"self"`
	Servers []Server `json:"servers"`
	// ServerCA is what to trust servers by from now on. An older server leaves it and the rest out.
	ServerCA string `json:"serverCA,omitempty"`
	// Pins are the CA hashes that this cluster's tokens may have.
	Pins []string `json:"pins,omitempty"`
	// CAStep is the step of a rotation that every server has taken.
	CAStep pki.Step `json:"caStep,omitempty"`
}

// Cluster is what every node of a cluster must agree on.
type Cluster struct {
	ClusterCIDR    []netip.Prefix `json:"clusterCIDR"`
	ServiceCIDR    []netip.Prefix `json:"serviceCIDR"`
	ClusterDNS     []netip.Addr   `json:"clusterDNS"`
	ClusterDomain  string         `json:"clusterDomain"`
	FlannelBackend string         `json:"flannelBackend"`

	SystemDefaultRegistry string `json:"systemDefaultRegistry,omitempty"`
	EmbeddedRegistry      bool   `json:"embeddedRegistry,omitempty"`
}

// Server is where one server listens.
type Server struct {
	ID         string         `json:"id"`
	Supervisor netip.AddrPort `json:"supervisor"`
	API        netip.AddrPort `json:"api"`
	// Internal is its node IP, unless that is the address above. A node in its network may reach only that:
	// servers behind one NAT share their external address, and not every router turns traffic back.
	Internal netip.Addr `json:"internal,omitzero"`
}

// Ways returns the server at each of its addresses, the advertised one first.
func (s Server) Ways() []Server {
	if !s.Internal.IsValid() {
		return []Server{s}
	}
	return []Server{s, {ID: s.ID, Supervisor: netip.AddrPortFrom(s.Internal, s.Supervisor.Port()), API: netip.AddrPortFrom(s.Internal, s.API.Port())}}
}

// Compare orders servers by ID.
func (s Server) Compare(other Server) int { return strings.Compare(s.ID, other.ID) }

// TunnelServers returns servers as the tunnel knows them: once for each address.
func TunnelServers(servers []Server) []tunnel.ServerInfo {
	infos := make([]tunnel.ServerInfo, 0, len(servers))
	for _, server := range servers {
		for _, way := range server.Ways() {
			infos = append(infos, tunnel.ServerInfo{ID: way.ID, Address: way.Supervisor.String()})
		}
	}
	return infos
}

// Servers knows the live servers.
type Servers interface {
	Self() Server
	Live() []Server
}
