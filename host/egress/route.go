package egress

import (
	"net/netip"

	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/sdk"
)

// Via is the way that a connection takes.
type Via string

// The ways. A connection that failed before one was chosen has ViaNone.
const (
	ViaNone   Via = "none"
	ViaDirect Via = "direct"
	ViaTunnel Via = "tunnel"
)

// Destination is what an address turned out to be.
type Destination struct {
	// Address is what is dialled: for a Service, one endpoint.
	Address string `json:"address,omitempty"`
	Kind    string `json:"kind,omitempty"`
	Node    string `json:"node,omitempty"`
	// Pod and Service are NAMESPACE/NAME.
	Pod     string `json:"pod,omitempty"`
	Service string `json:"service,omitempty"`
}

// String names the destination for a message.
func (d Destination) String() string {
	switch {
	case d.Pod != "":
		return d.Address + " (pod " + d.Pod + ")"
	case d.Kind == sdk.KindKubelet.String():
		return d.Address + " (kubelet of " + d.Node + ")"
	case d.Node != "":
		return d.Address + " (node " + d.Node + ")"
	case d.Kind == sdk.KindService.String():
		return d.Address + " (service " + d.Service + ")"
	}
	return d.Address
}

// Route is where a connection went, and which policy decided.
type Route struct {
	Destination

	Via Via `json:"via,omitempty"`
	// Agent is the node whose tunnel is used. It may differ from Node.
	Agent string `json:"agent,omitempty"`
	// Fallback is set if a direct dial replaced a tunnel.
	Fallback bool `json:"fallback,omitempty"`
	// Proxy is the HTTP proxy through which a direct dial left the cluster.
	Proxy string `json:"proxy,omitempty"`
	// Module is the policy that decided, and Why its reason.
	Module string `json:"module,omitempty"`
	Why    string `json:"why,omitempty"`
}

// Way says in a few words how the route goes.
func (r Route) Way() string {
	switch {
	case r.Via == ViaTunnel && r.Agent != "":
		return "tunnel to " + r.Agent
	case r.Fallback:
		return "direct (fallback)"
	case r.Proxy != "":
		return "direct (through proxy " + r.Proxy + ")"
	case r.Via == "":
		return string(ViaNone)
	}
	return string(r.Via)
}

// A candidate is one address on the way to being dialled.
type candidate struct {
	routes.Match

	// service is the one that the client asked for, if this is its endpoint.
	service  *routes.Service
	portName string
	// named is set if this is the name that the client asked for.
	named bool
	place int // among the candidates, as the policies rank them; 0 is the best
}

func candidateOf(m routes.Match) candidate {
	if m.Kind == sdk.KindService {
		return candidate{Match: m, service: m.Service, portName: m.PortName}
	}
	return candidate{Match: m}
}

// nodeName also knows the node of a pod whose Node object is missing.
func (p candidate) nodeName() string {
	switch {
	case p.Node != nil:
		return p.Node.Name
	case p.Pod != nil:
		return p.Pod.Node
	}
	return ""
}

func (p candidate) destination(asked target) Destination {
	d := Destination{Kind: p.Kind.String(), Node: p.nodeName()}
	switch {
	case p.IP.IsValid():
		d.Address = netip.AddrPortFrom(p.IP, p.Port).String()
	case p.named:
		d.Address = asked.String()
	default:
		// The node's own agent knows what its name means.
		d.Address = target{host: d.Node, port: p.Port}.String()
	}
	if p.Pod != nil {
		d.Pod = p.Pod.Namespace + "/" + p.Pod.Name
	}
	if p.service != nil {
		d.Service = p.service.Namespace + "/" + p.service.Name
	}
	return d
}
