package egress

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/sdk"
)

// A query is what a client asked for, and who that client is.
type query struct {
	asked  target
	caller sdk.Caller
}

// request gathers the facts that the policies see.
func (r *Router) request(q query, p candidate) *sdk.Request {
	facts := &sdk.Request{
		Host:          q.asked.host,
		AskedPort:     q.asked.port,
		IP:            p.IP,
		Port:          p.Port,
		Kind:          p.Kind,
		InClusterCIDR: p.InClusterCIDR,
		Node:          r.nodeFacts(p.nodeName(), p.Node),
		ServerIsNode:  r.self.NodeName != "",
		Mode:          r.mode(),
		Time:          time.Now(),
		Caller:        q.caller,
		SharedAddress: p.Shared,
	}
	if p.CIDRNode != nil {
		if facts.CIDRNode = facts.Node; p.CIDRNode != p.Node {
			facts.CIDRNode = r.nodeFacts(p.CIDRNode.Name, p.CIDRNode)
		}
	}
	if owner := cmp.Or(facts.Node, facts.CIDRNode); owner.Name != "" && !owner.Connected {
		facts.CanRelay = len(r.relaysFor(p)) > 0
	}
	if pod := p.Pod; pod != nil {
		facts.Pod = sdk.Pod{
			Namespace: pod.Namespace, Name: pod.Name, Labels: pod.Labels, ServiceAccount: pod.ServiceAccount,
			HostNetwork: pod.HostNetwork, Services: r.index.ServicesOf(pod),
		}
	}
	if s := p.service; s != nil {
		facts.Service = sdk.Service{Namespace: s.Namespace, Name: s.Name, Labels: s.Labels, PortName: p.portName}
	}
	return facts
}

// nodeFacts takes a nil n for a node whose object is missing.
func (r *Router) nodeFacts(name string, n *routes.Node) sdk.Node {
	if name == "" {
		return sdk.Node{}
	}
	agent := r.agentState(name)
	facts := sdk.Node{
		Name: name, Connected: agent.Connected, Local: agent.Local, Responsive: agent.responsive(),
		TakesPodTraffic: config.Mode(agent.Mode).TakesPodTraffic(),
	}
	if n != nil {
		facts.Labels, facts.Silent, facts.TakesPodTraffic = n.Labels, n.Silent, facts.TakesPodTraffic || n.Labelled
	}
	return facts
}

// lookup leaves nodes' claims out for the controlplane selection, whose webhooks
// decide who may do what in the cluster.
func (a *attempt) lookup(at netip.AddrPort) routes.Match {
	m := a.index.Lookup(at)
	if a.caller == sdk.CallerControlPlane {
		return a.index.WithoutClaims(m)
	}
	return m
}

// endpoint gives the controlplane selection only the node that the EndpointSlice names.
func (a *attempt) endpoint(service candidate, e routes.Endpoint) candidate {
	p := candidate{Match: a.index.LookupEndpoint(e), service: service.service, portName: service.portName}
	if a.caller == sdk.CallerControlPlane && (e.Node == "" || p.nodeName() != e.Node) {
		p.Match = a.index.WithoutClaims(p.Match)
	}
	return p
}
