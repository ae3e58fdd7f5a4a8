package routes

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/claimed"
	"github.com/postern-project/postern/sdk"
)

// EgressLabel, set to "true" on a Node, says that its agent takes pod traffic.
const EgressLabel = "egress.k3s.io/cluster"

// defaultKubeletPort stands in until a kubelet has reported its own.
const defaultKubeletPort = 10250

// Node is what routing needs of a Node. Like every object in the index, it
// never changes once it is there.
type Node struct {
	Name   string
	UID    types.UID
	Labels sdk.Labels
	// IPs has the internal addresses first.
	IPs []netip.Addr
	// Names are in lower case, and begin with the object's own.
	Names       []string
	KubeletPort uint16
	PodCIDRs    []netip.Prefix
	// Labelled is set if the Node carries EgressLabel.
	Labelled bool
	// Silent is set once the control plane has stopped hearing from the kubelet.
	Silent bool
	// ControlPlane is set if the Node has that role, which a kubelet cannot give itself.
	ControlPlane bool
	// Alias is the Node's address of AliasAddressType, if any. It claims nothing.
	Alias string

	created int64
}

// IP returns the address that the node's names stand for, if it has one.
func (n *Node) IP() netip.Addr {
	if len(n.IPs) == 0 {
		return netip.Addr{}
	}
	return n.IPs[0]
}

// NodeOf keeps what routing needs of a Node.
func NodeOf(from *corev1.Node) *Node {
	n := &Node{
		Name:        sharedNames.share(from.Name),
		UID:         from.UID,
		Labels:      sdk.NewLabels(from.Labels),
		KubeletPort: defaultKubeletPort,
		Labelled:    from.Labels[EgressLabel] == "true",
		created:     from.CreationTimestamp.Unix(),
	}
	_, n.ControlPlane = from.Labels["node-role.kubernetes.io/control-plane"]
	if port := from.Status.DaemonEndpoints.KubeletEndpoint.Port; claimed.ValidPort(port) {
		n.KubeletPort = uint16(port)
	}
	own := claimed.ByNode(from)
	n.IPs, n.Names, n.PodCIDRs, n.Alias = own.IPs, own.Names, own.PodCIDRs, own.Alias
	n.Silent = slices.ContainsFunc(from.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	})
	return n
}

// Pod is what routing needs of a Pod. The informer caches this very value.
type Pod struct {
	controllers.Identity

	Node           string
	ServiceAccount string
	Labels         sdk.Labels
	// IPs are the node's if HostNetwork is set.
	IPs         []netip.Addr
	HostNetwork bool
	Terminating bool
	// Finished pods own no address, although their status still shows one.
	Finished bool

	// hostPorts have no address where they are open on all of the node's.
	hostPorts []netip.AddrPort
	created   int64
}

func (p *Pod) running() bool { return !p.Finished && p.Node != "" }

// HostPorts returns the TCP ports that the pod declares on its node.
func (p *Pod) HostPorts() (ports []uint16) {
	for _, at := range p.hostPorts {
		ports = append(ports, at.Port())
	}
	return ports
}

// OwnIPs returns nothing for a pod that has finished or uses its node's addresses.
func (p *Pod) OwnIPs() []netip.Addr {
	if p.HostNetwork || !p.running() {
		return nil
	}
	return p.IPs
}

// PodOf keeps what routing needs of a Pod.
func PodOf(from *corev1.Pod) *Pod {
	p := &Pod{
		Identity:       controllers.IdentityOf(&from.ObjectMeta),
		Node:           sharedNames.share(from.Spec.NodeName),
		ServiceAccount: sharedNames.share(from.Spec.ServiceAccountName),
		IPs:            claimed.PodIPs(from),
		HostNetwork:    from.Spec.HostNetwork,
		Terminating:    from.DeletionTimestamp != nil,
		Finished:       claimed.Finished(from),
		Labels:         sharedLabels.share(sdk.NewLabels(from.Labels)),
		created:        from.CreationTimestamp.Unix(),
	}
	if p.running() {
		p.hostPorts = claimed.HostPorts(from)
	}
	return p
}

// Service is what routing needs of a Service.
type Service struct {
	controllers.Identity

	Labels sdk.Labels
	// IPs is empty for a headless or an ExternalName Service.
	IPs []netip.Addr
	// Ports are the TCP ones.
	Ports        []Port
	ExternalName string

	selector sdk.Labels
}

// Headless reports whether the Service has endpoints but no ClusterIP.
func (s *Service) Headless() bool { return len(s.IPs) == 0 && s.ExternalName == "" }

// Port is a TCP port of a Service or of its endpoints.
type Port struct {
	Name   string
	Number uint16
}

// ServiceOf keeps what routing needs of a Service.
func ServiceOf(from *corev1.Service) *Service {
	s := &Service{
		Identity: controllers.IdentityOf(&from.ObjectMeta),
		Labels:   sdk.NewLabels(from.Labels),
		IPs:      claimed.AppendIP(nil, from.Spec.ClusterIP),
		selector: sdk.NewLabels(from.Spec.Selector),
	}
	if from.Spec.Type == corev1.ServiceTypeExternalName {
		s.ExternalName = from.Spec.ExternalName
	}
	for _, ip := range from.Spec.ClusterIPs {
		s.IPs = claimed.AppendIP(s.IPs, ip)
	}
	for _, port := range from.Spec.Ports {
		if claimed.ValidPort(port.Port) && claimed.IsTCP(port.Protocol) {
			s.Ports = append(s.Ports, Port{Name: port.Name, Number: uint16(port.Port)})
		}
	}
	return s
}

// EndpointSlice is what routing needs of an EndpointSlice.
type EndpointSlice struct {
	controllers.Identity

	service  string
	ports    []Port
	backends []backend
	// fromPods is set if Kubernetes derives the addresses from the pods' status.
	fromPods bool
}

type backend struct {
	ip    netip.Addr
	node  string
	pod   string
	state backendState
}

type backendState uint8

const (
	backendNotReady backendState = iota
	backendReady
	// backendDraining is terminating, but still passes its readiness probe.
	backendDraining
)

// EndpointSliceOf keeps what routing needs of an EndpointSlice.
func EndpointSliceOf(from *discoveryv1.EndpointSlice) *EndpointSlice {
	s := &EndpointSlice{
		Identity: controllers.IdentityOf(&from.ObjectMeta),
		service:  from.Labels[discoveryv1.LabelServiceName],
		fromPods: from.Labels[discoveryv1.LabelManagedBy] == "endpointslice-controller.k8s.io",
		backends: make([]backend, 0, len(from.Endpoints)),
	}
	for _, port := range from.Ports {
		if number := ptr.Deref(port.Port, 0); claimed.ValidPort(number) && claimed.IsTCP(ptr.Deref(port.Protocol, "")) {
			s.ports = append(s.ports, Port{Name: ptr.Deref(port.Name, ""), Number: uint16(number)})
		}
	}
	for i := range from.Endpoints {
		if b := backendOf(&from.Endpoints[i]); b.ip.IsValid() {
			s.backends = append(s.backends, b)
		}
	}
	return s
}

func backendOf(from *discoveryv1.Endpoint) backend {
	b := backend{node: sharedNames.share(ptr.Deref(from.NodeName, ""))}
	// Kubernetes gives no meaning to any address but the first.
	if len(from.Addresses) > 0 {
		b.ip = claimed.ParseIP(from.Addresses[0])
	}
	if from.TargetRef != nil && from.TargetRef.Kind == "Pod" {
		b.pod = from.TargetRef.Name
	}
	switch c := from.Conditions; {
	case ptr.Deref(c.Ready, true):
		b.state = backendReady
	case ptr.Deref(c.Serving, false) && ptr.Deref(c.Terminating, false):
		b.state = backendDraining
	}
	return b
}
