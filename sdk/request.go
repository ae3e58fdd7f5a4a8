package sdk

import (
	"net/netip"
	"strconv"
	"time"
)

// Request describes one address that the control plane is about to dial.
//
// One connection can bring several requests. A Service is asked about as
// [KindService] and then once for each endpoint that is tried. A name that is
// no node's is asked about with no IP and, if it is to be dialled directly,
// once more for each address that it resolves to.
//
// Node, CIDRNode, Pod and Service are zero where they do not apply, so any of
// their fields may be read without a check.
type Request struct {
	// Host is the name or address that the client asked for, without brackets
	// or port. It stays the same in every request of a connection.
	Host string
	// AskedPort is the port that the client asked for.
	AskedPort uint16

	// IP is the address to be dialled: the endpoint's for a Service, the
	// InternalIP for a node's name. It is never IPv4-mapped and has no zone.
	// It is invalid for a name that has not been resolved, and for a node whose
	// address the server has refused.
	IP netip.Addr
	// Port is the port to be dialled. It differs from AskedPort only for a
	// Service's endpoint.
	Port uint16

	// Kind says what listens at IP and Port.
	Kind Kind
	// InClusterCIDR is set if IP lies in one of the cluster's pod networks, or
	// in any node's pod CIDR.
	InClusterCIDR bool
	// CIDRNode is the node whose pod CIDR holds IP. It may differ from Node,
	// since some network plugins ignore pod CIDRs.
	CIDRNode Node

	// Node is the node that has the address (KindKubelet, KindNodePort) or runs
	// the pod (KindPod).
	Node Node
	// Pod is the pod that has the address (KindPod), or the one known to be
	// behind a node's port (KindNodePort).
	Pod Pod
	// Service is the Service that the client asked for. It is set for
	// KindService and in the request for each of its endpoints.
	Service Service

	// ServerIsNode is set if this server runs a node too, and so is on the pod
	// network.
	ServerIsNode bool
	// Mode is the server's egress-selector-mode.
	Mode Mode
	// Time is when the question was put.
	Time time.Time

	// Caller is the part of the API server that asks.
	Caller Caller
	// SharedAddress is set if Node is not the only machine with this address, as
	// when sites use the same LAN addresses. A direct dial may then reach another.
	SharedAddress bool
	// CanRelay is set if the destination's node has no agent connected, and
	// another node's agent offers to dial the address. See [Relay].
	CanRelay bool
	// Ranking is set only in a request to a [Ranker].
	Ranking Ranking
}

// Caller is one of the API server's egress selections.
type Caller uint8

// The callers.
const (
	// CallerCluster carries logs, exec, the proxy subresources, and the webhooks
	// and aggregated APIs that are given as a Service.
	CallerCluster Caller = iota
	// CallerControlPlane carries authentication, authorization and audit webhooks,
	// and all that are given by URL. Since no node may attract those, its requests
	// name a node or a pod only for a Service's endpoint.
	CallerControlPlane
)

// String returns the selection's name.
func (c Caller) String() string {
	switch c {
	case CallerCluster:
		return "cluster"
	case CallerControlPlane:
		return "controlplane"
	}
	return "caller-" + strconv.Itoa(int(c))
}

// Node is a Kubernetes node. Name is empty if there is none.
type Node struct {
	Name   string
	Labels Labels
	// Connected is set if the node's agent has a session with this server.
	Connected bool
	// TakesPodTraffic is set if the node has a live session in pod or cluster
	// mode, or carries the label egress.k3s.io/cluster=true.
	TakesPodTraffic bool
	// Local is set if this is the server's own node.
	Local bool
	// Responsive is set if the agent is connected, answers its heartbeats and is
	// not stopping.
	Responsive bool
	// Silent is set if the control plane has stopped hearing from the kubelet.
	Silent bool
}

// Pod is a Kubernetes pod. Name is empty if there is none.
type Pod struct {
	Namespace      string
	Name           string
	Labels         Labels
	ServiceAccount string
	HostNetwork    bool
	// Services are those of the pod's namespace whose selector matches it.
	Services Names
}

// Service is a Kubernetes Service. Name is empty if there is none.
type Service struct {
	Namespace string
	Name      string
	Labels    Labels
	// PortName is the name of the Service port that was asked for, if it has one.
	PortName string
}

// Kind says what listens at a destination. Later versions may add kinds.
type Kind uint8

// The kinds of destination.
const (
	// KindOther is no node, pod or Service that the server knows. With
	// InClusterCIDR it may be a pod that the server has not heard of yet.
	KindOther Kind = iota
	// KindKubelet is a node's kubelet port, by IP or by any of the node's names.
	KindKubelet
	// KindNodePort is any other port of a node: hostNetwork, hostPort, NodePort.
	KindNodePort
	// KindPod is a pod's own IP.
	KindPod
	// KindService is a Service's ClusterIP and port, before an endpoint is
	// chosen. If the whole chain passes, the host asks again for each endpoint
	// that it tries. Any other answer applies to the ClusterIP as given.
	KindService
)

// String returns the name that case files and postern explain use.
func (k Kind) String() string {
	switch k {
	case KindOther:
		return "other"
	case KindKubelet:
		return "kubelet"
	case KindNodePort:
		return "node-port"
	case KindPod:
		return "pod"
	case KindService:
		return "service"
	}
	return "kind-" + strconv.Itoa(int(k))
}

// Mode is a value of egress-selector-mode.
type Mode string

// The modes, each named for the built-in module that ends the chain.
const (
	ModeDisabled Mode = "disabled"
	ModeAgent    Mode = "agent"
	ModePod      Mode = "pod"
	ModeCluster  Mode = "cluster"
)
