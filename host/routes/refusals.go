package routes

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/internal/claimed"
)

// ErrServerAddress is the one refusal that an honest node may meet, at a site with a server's LAN addresses.
var ErrServerAddress = errors.New("it belongs to a server")

// The other causes for which a claim is refused. A node writes its own addresses and its pods', and
// may register with any pod CIDR.
var (
	errNotRoutable = errors.New("it is loopback, link-local or otherwise reserved")
	errServiceCIDR = errors.New("it lies in service-cidr")
	errPodNetwork  = errors.New("it is a pod address outside the node's own pod CIDR")
	errOutsideCIDR = errors.New("it is no part of cluster-cidr")
	errOverlap     = errors.New("it overlaps the pod CIDR of a Node that is no younger")
)

// Server is a server's name, and the addresses and further names that only its own node may claim.
type Server struct {
	Name  string
	IPs   []netip.Addr
	Names []string
}

// SetServers replaces the list of other servers. A Node with the control-plane role is one in any case.
func (x *Index) SetServers(servers []Server) {
	x.writeNodes(func() {
		x.serverIPs, x.serverNames = claims[netip.Addr, string]{}, claims[string, string]{}
		for _, s := range append([]Server{x.networks.Self}, servers...) {
			for _, ip := range s.IPs {
				x.serverIPs.apply(addClaim, ip.Unmap().WithZone(""), s.Name)
			}
			for _, name := range append([]string{s.Name}, s.Names...) {
				x.serverNames.apply(addClaim, claimed.CanonicalName(name), s.Name)
			}
		}
	})
}

// CheckAddress says why the node of that name cannot have ip as an address of
// its own. The answer holds until NodesChanged.
func (x *Index) CheckAddress(node string, ip netip.Addr) error {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.checkNodeIP(cmp.Or(x.nodes[node], &Node{Name: node}), ip.Unmap())
}

// checkIP applies to the addresses of a node and of its pods alike.
func (x *Index) checkIP(node string, ip netip.Addr) error {
	err := x.checkUnreserved(ip)
	if errors.Is(err, ErrServerAddress) && (slices.Contains(x.serverIPs[ip], node) || slices.Contains(x.controlPlaneIPs[ip], node)) {
		return nil
	}
	return err
}

// checkUnreserved returns nil if checkIP would for every node. A lookup asks this
// first, since reading a claimant's name is a cache miss in a large cluster.
func (x *Index) checkUnreserved(ip netip.Addr) error {
	switch {
	case !ip.IsGlobalUnicast() || claimed.AliasNetwork.Contains(ip):
		return errNotRoutable
	case within(x.networks.Service, ip):
		return errServiceCIDR
	case len(x.serverIPs[ip])+len(x.controlPlaneIPs[ip]) > 0:
		return ErrServerAddress
	}
	return nil
}

func (x *Index) checkNodeIP(n *Node, ip netip.Addr) error {
	if err := x.checkIP(n.Name, ip); err != nil {
		return err
	}
	holder, held := x.podCIDRs.Lookup(ip)
	inCluster := within(x.networks.Cluster, ip)
	// Without cluster-cidr, a pod CIDR is a claim too, and the older one wins.
	if held && holder != n && (inCluster || holder.created <= n.created) || !held && inCluster && !x.networks.Attached {
		return errPodNetwork
	}
	return nil
}

func (x *Index) checkName(n *Node, name string) error {
	switch servers := x.serverNames[name]; {
	case strings.HasSuffix("."+name, ".localhost"), name == "localhost.localdomain", name == "ip6-localhost", name == "ip6-loopback":
		return errNotRoutable
	case len(servers) > 0 && !slices.Contains(servers, n.Name) && !n.ControlPlane:
		return ErrServerAddress
	}
	return nil
}

// CheckPodCIDR says why no node can have this pod CIDR.
func (n Networks) CheckPodCIDR(cidr netip.Prefix) error {
	switch {
	case claimed.Outside(n.Cluster, cidr):
		return errOutsideCIDR
	case claimed.Reserved(cidr):
		return errNotRoutable
	case slices.ContainsFunc(n.Service, cidr.Overlaps):
		return errServiceCIDR
	}
	return nil
}

// claimPodCIDR judges again each claim that this one overlaps.
func (x *Index) claimPodCIDR(op claimOp, n *Node, cidr netip.Prefix) {
	if x.networks.CheckPodCIDR(cidr) != nil {
		return
	}
	x.claimedCIDRs.Modify(cidr, func(owners []*Node, _ bool) ([]*Node, bool) {
		owners = changed(op, owners, n)
		return owners, len(owners) == 0
	})
	x.podCIDRs.Delete(cidr)
	for affected, owners := range x.overlapping(cidr) {
		oldest := slices.MinFunc(owners, func(a, b *Node) int { return cmp.Compare(a.created, b.created) })
		x.podCIDRs.Insert(affected, oldest)
		for _, others := range x.overlapping(affected) {
			if slices.ContainsFunc(others, func(other *Node) bool { return other != oldest && other.created <= oldest.created }) {
				x.podCIDRs.Delete(affected)
			}
		}
	}
}

func (x *Index) overlapping(cidr netip.Prefix) map[netip.Prefix][]*Node {
	all := maps.Collect(x.claimedCIDRs.Supernets(cidr))
	maps.Insert(all, x.claimedCIDRs.Subnets(cidr))
	return all
}

func (x *Index) checkPodCIDR(n *Node, cidr netip.Prefix) error {
	err := x.networks.CheckPodCIDR(cidr)
	if holder, _ := x.podCIDRs.Get(cidr); err == nil && holder != n {
		return errOverlap
	}
	return err
}

// PodCIDRs returns the nodes' pod CIDRs, but for the refused ones.
func (x *Index) PodCIDRs() (cidrs []netip.Prefix) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	for cidr := range x.podCIDRs.All() {
		cidrs = append(cidrs, cidr)
	}
	return cidrs
}

// A Refusal is a claim that attracts no connection.
type Refusal struct {
	Node string
	// Claim reads as "address 127.0.0.1" or "IP 127.0.0.1 of pod default/web".
	Claim string
	Cause error
	// Harmless is set where an honest node may well make the claim, as one whose
	// site has the LAN addresses of a server's.
	Harmless bool
}

// Refusals returns each refused claim, by node.
func (x *Index) Refusals() (all []Refusal) {
	x.mu.RLock()
	nodes, pods := values(x.nodes), values(x.pods)
	x.mu.RUnlock()
	for _, n := range nodes {
		for _, c := range x.claimsOf(n) {
			if c.err != nil {
				harmless := errors.Is(c.err, ErrServerAddress) || c.what == claimedName && c.address == n.Name
				all = append(all, Refusal{Node: n.Name, Claim: c.what + " " + c.address, Cause: c.err, Harmless: harmless})
			}
		}
	}
	for _, p := range pods {
		for _, ip := range p.OwnIPs() {
			if err := x.checkPodIP(p, ip); err != nil {
				all = append(all, Refusal{Node: p.Node, Claim: "IP " + ip.String() + " of pod " + p.Namespace + "/" + p.Name, Cause: err})
			}
		}
	}
	slices.SortFunc(all, func(a, b Refusal) int { return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Claim, b.Claim)) })
	return all
}

var errNodeAddress = errors.New("it is a node's address, and the pod is not on the host network")

// checkPodIP takes the lock.
func (x *Index) checkPodIP(p *Pod, ip netip.Addr) error {
	x.mu.RLock()
	defer x.mu.RUnlock()
	err := x.checkIP(p.Node, ip)
	if err == nil && len(x.nodesAt(ip)) > 0 {
		return errNodeAddress
	}
	return err
}

const (
	claimedIP   = "address"
	claimedName = "name"
	claimedCIDR = "pod CIDR"
)

type nodeClaim struct {
	what, address string
	ip            netip.Addr // invalid for a name
	err           error
}

// claimsOf takes the lock.
func (x *Index) claimsOf(n *Node) (all []nodeClaim) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	for _, ip := range n.IPs {
		all = append(all, nodeClaim{claimedIP, ip.String(), ip, x.checkNodeIP(n, ip)})
	}
	for _, name := range n.Names {
		all = append(all, nodeClaim{claimedName, name, netip.Addr{}, x.checkName(n, name)})
	}
	for _, cidr := range n.PodCIDRs {
		all = append(all, nodeClaim{claimedCIDR, cidr.String(), cidr.Addr(), x.checkPodCIDR(n, cidr)})
	}
	return all
}
