package routes

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/internal/claimed"
	"github.com/postern-project/postern/sdk"
)

// AmbiguityCure says what to do about an address that several nodes claim.
const AmbiguityCure = "delete the stale Node, or have the API server prefer Hostname " +
	"(kube-apiserver-arg: kubelet-preferred-address-types=Hostname,InternalIP)"

// Match is what the index knows of one destination. Pointers are nil where
// they do not apply.
type Match struct {
	Kind sdk.Kind
	// IP is invalid for a name that is no node's, or whose node has no address that it may claim.
	IP   netip.Addr
	Port uint16

	// Node is nil also for a pod whose Node object is missing.
	Node *Node
	// Rivals holds every claimant, if there is more than one. Kind and Node are
	// then unset: pick one and call OnNode.
	Rivals []*Node
	// Shared is set if the address that Node lists is not its alone.
	Shared bool
	Pod    *Pod
	// Service is set for a ClusterIP even at a port that it lacks, though Kind
	// is then KindOther.
	Service  *Service
	PortName string

	InClusterCIDR bool
	InServiceCIDR bool
	CIDRNode      *Node
}

// Lookup says what listens at an address. A ClusterIP outranks a node's
// address, which outranks a pod's: the order in which they are hard to forge.
func (x *Index) Lookup(at netip.AddrPort) Match {
	x.mu.RLock()
	defer x.mu.RUnlock()
	if claimed.AliasNetwork.Contains(at.Addr()) {
		if named := x.aliases[at.Addr()]; len(named) == 1 {
			return x.atNode(named[0], named[0].IP(), at.Port())
		}
	}
	m := x.locate(at.Addr(), at.Port())
	if owners := x.serviceIPs[m.IP]; len(owners) > 0 {
		// Only a missed deletion leaves two, and then not for long.
		m.Service = owners[len(owners)-1]
		for _, port := range m.Service.Ports {
			if port.Number == m.Port {
				m.Kind, m.PortName = sdk.KindService, port.Name
			}
		}
		return m
	}
	x.identify(&m)
	return m
}

// LookupName says what listens at a port of the node with that name, if any.
func (x *Index) LookupName(name string, port uint16) (Match, bool) {
	name = claimed.CanonicalName(name)
	x.mu.RLock()
	defer x.mu.RUnlock()
	// No node can take the name of another's object by listing it as its own.
	owners := x.nodeNames[name]
	if n := x.nodes[name]; n != nil {
		owners = []*Node{n}
	}
	owners = admitted(owners, func(n *Node) error { return x.checkName(n, name) })
	if len(owners) != 1 {
		return Match{Port: port, Rivals: owners}, len(owners) > 0
	}
	return x.atNode(owners[0], owners[0].IP(), port), true
}

// OnNode settles a match that has rivals in favour of n.
func (x *Index) OnNode(m Match, n *Node) Match {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.atNode(n, cmp.Or(m.IP, n.IP()), m.Port)
}

// WithoutClaims returns m as it would be if no node claimed anything.
func (x *Index) WithoutClaims(m Match) Match {
	if m.Service != nil {
		return m
	}
	return Match{IP: m.IP, Port: m.Port, InClusterCIDR: within(x.networks.Cluster, m.IP), InServiceCIDR: m.InServiceCIDR}
}

// LookupEndpoint is Lookup for a Service's endpoint. Where an address has
// several claimants, the endpoint's own word picks among them; it never adds one.
func (x *Index) LookupEndpoint(e Endpoint) Match {
	x.mu.RLock()
	defer x.mu.RUnlock()
	var m Match
	if n := x.listing(e.Node, e.Address.Addr()); n != nil {
		m = x.atNode(n, e.Address.Addr(), e.Address.Port())
	} else {
		m = x.locate(e.Address.Addr(), e.Address.Port())
		x.identify(&m)
	}
	p := x.pods[objectKey{e.Namespace, e.Pod}]
	switch {
	case p == nil || !p.running():
	case m.Kind == sdk.KindPod && slices.Contains(p.OwnIPs(), m.IP) && x.checkIP(p.Node, m.IP) == nil:
		m.Pod, m.Node = p, x.nodes[p.Node]
	case m.Kind == sdk.KindNodePort && m.Pod == nil && p.HostNetwork && p.Node == m.Node.Name:
		m.Pod = p // it need not have declared the port
	}
	return m
}

// listing returns the node of that name if it lists ip, be the claim refused or not.
func (x *Index) listing(node string, ip netip.Addr) *Node {
	if n := x.nodes[node]; n != nil && slices.Contains(n.IPs, ip) {
		return n
	}
	return nil
}

// ServicesOf names the Services whose selector matches the pod.
func (x *Index) ServicesOf(p *Pod) sdk.Names {
	x.mu.RLock()
	defer x.mu.RUnlock()
	var names []string
	for key, value := range p.Labels.All() {
		for _, s := range x.selectors[label{p.Namespace, key, value}] {
			if p.Labels.Contains(s.selector) {
				names = append(names, s.Name)
			}
		}
	}
	return sdk.NewNames(names...)
}

func (x *Index) locate(ip netip.Addr, port uint16) Match {
	m := Match{IP: ip, Port: port, InClusterCIDR: within(x.networks.Cluster, ip), InServiceCIDR: within(x.networks.Service, ip)}
	if holder, ok := x.podCIDRs.Lookup(ip); ok && (x.checkUnreserved(ip) == nil || x.checkIP(holder.Name, ip) == nil) {
		m.InClusterCIDR, m.CIDRNode = true, holder
	}
	return m
}

func (x *Index) identify(m *Match) {
	switch owners := x.nodesAt(m.IP); len(owners) {
	case 0:
		if r := x.podAt(m.IP, m.CIDRNode); r.pod != nil {
			m.Kind, m.Pod, m.Node = sdk.KindPod, r.pod, r.ref.node
		}
	case 1:
		x.onNode(m, owners[0])
	default:
		m.Rivals = owners
	}
}

// nodesAt returns the nodes whose claim to ip is not refused.
func (x *Index) nodesAt(ip netip.Addr) []*Node {
	return admitted(x.nodeIPs[ip], func(n *Node) error { return x.checkNodeIP(n, ip) })
}

func admitted(nodes []*Node, check func(*Node) error) (kept []*Node) {
	for _, n := range nodes {
		if check(n) == nil {
			kept = append(kept, n)
		}
	}
	return kept
}

// atNode is the match for a port of a node that is known by more than ip. A
// refused ip is left out, so that nothing dials it directly.
func (x *Index) atNode(n *Node, ip netip.Addr, port uint16) Match {
	m := Match{Port: port, Shared: ip.IsValid()}
	if x.checkNodeIP(n, ip) == nil {
		m = x.locate(ip, port)
		m.Shared = slices.ContainsFunc(x.nodeIPs[ip], func(other *Node) bool { return other != n && x.checkNodeIP(other, ip) == nil })
	}
	x.onNode(&m, n)
	return m
}

func (x *Index) onNode(m *Match, n *Node) {
	m.Kind, m.Node, m.Rivals = sdk.KindKubelet, n, nil
	if m.Port == n.KubeletPort {
		return
	}
	m.Kind = sdk.KindNodePort
	for _, p := range x.hostPorts[hostPort{n.Name, m.Port}] {
		open := slices.ContainsFunc(p.hostPorts, func(at netip.AddrPort) bool {
			return at.Port() == m.Port && (!at.Addr().IsValid() || at.Addr() == m.IP)
		})
		if open && (m.Pod == nil || outranks(p, m.Pod, nil)) {
			m.Pod = p
		}
	}
}

// podAt picks the pod that most likely has an address now.
func (x *Index) podAt(ip netip.Addr, cidrNode *Node) podRef {
	var best podRef
	unreserved := x.checkUnreserved(ip) == nil
	consider := func(r podRef) {
		if r.pod != nil && (unreserved || x.checkIP(r.pod.Node, ip) == nil) && (best.pod == nil || outranks(r.pod, best.pod, cidrNode)) {
			best = r
		}
	}
	consider(x.podIPs.first[ip])
	for _, r := range x.podIPs.further[ip] {
		consider(r)
	}
	return best
}

// outranks prefers a pod on the node whose pod CIDR holds the address (a node
// writes its pods' status, and could claim any), then one that is not
// terminating, then the younger.
func outranks(a, b *Pod, cidrNode *Node) bool {
	switch {
	case cidrNode != nil && (a.Node == cidrNode.Name) != (b.Node == cidrNode.Name):
		return a.Node == cidrNode.Name
	case a.Terminating != b.Terminating:
		return b.Terminating
	case a.created != b.created:
		return a.created > b.created
	}
	return a.UID > b.UID
}

func within(networks []netip.Prefix, ip netip.Addr) bool {
	return slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(ip) })
}

// Endpoint is one address behind a Service's port. Node and Pod may be empty.
type Endpoint struct {
	Address   netip.AddrPort
	Node      string
	Namespace string
	Pod       string
}

// Endpoints returns the ready endpoints behind a match of KindService, in the
// family of its ClusterIP, and how many others there are. As in kube-proxy,
// terminating ones that still serve stand in when none is ready.
func (x *Index) Endpoints(m Match) (usable []Endpoint, others int) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	var draining []Endpoint
	total := 0
	for _, s := range x.serviceSlices[objectKey{m.Service.Namespace, m.Service.Name}] {
		i := slices.IndexFunc(s.ports, func(p Port) bool { return p.Name == m.PortName })
		for _, b := range s.backends {
			if i < 0 || b.ip.Is4() != m.IP.Is4() {
				continue
			}
			total++
			ip := x.currentIP(s, b)
			if s.fromPods && x.checkIP(b.node, ip) != nil && x.listing(b.node, ip) == nil {
				continue // a node would else have the server dial its own loopback
			}
			e := Endpoint{Address: netip.AddrPortFrom(ip, s.ports[i].Number), Node: b.node, Namespace: s.Namespace, Pod: b.pod}
			switch b.state {
			case backendReady:
				usable = append(usable, e)
			case backendDraining:
				draining = append(draining, e)
			case backendNotReady:
			}
		}
	}
	if len(usable) == 0 {
		usable = draining
	}
	return usable, total - len(usable)
}

// currentIP believes a pod over a slice that was derived from it. After a
// reboot a webhook's pod has a new IP, and the write that would correct its
// slice may need that very webhook.
func (x *Index) currentIP(s *EndpointSlice, b backend) netip.Addr {
	if p := x.pods[objectKey{s.Namespace, b.pod}]; s.fromPods && p != nil && p.running() && p.Node == b.node {
		for _, ip := range p.IPs {
			if ip.Is4() == b.ip.Is4() {
				return ip
			}
		}
	}
	return b.ip
}

// Node returns the node of that name, or nil.
func (x *Index) Node(name string) *Node {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.nodes[name]
}

// Nodes returns every node, in no order.
func (x *Index) Nodes() []*Node {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return values(x.nodes)
}

// Services returns every Service, in no order.
func (x *Index) Services() []*Service {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return values(x.services)
}

// Pod returns the pod of that name, or nil.
func (x *Index) Pod(namespace, name string) *Pod {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.pods[objectKey{namespace, name}]
}

// Service returns the Service of that name, or nil.
func (x *Index) Service(namespace, name string) *Service {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.services[objectKey{namespace, name}]
}

func values[K comparable, V any](m map[K]V) []V {
	return slices.AppendSeq(make([]V, 0, len(m)), maps.Values(m))
}

// NameSome names the first few nodes and counts the rest, for a message.
func NameSome(nodes []*Node) string {
	const shown = 3
	names := make([]string, len(nodes))
	for i, n := range nodes {
		names[i] = n.Name
	}
	slices.Sort(names)
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}
