// Package peers carries, from servers to agents, which node holds which pod network.
//
// Agents ask a server because a node may read no Node but its own, and because
// the server can first discard the claims that would divert another's traffic.
package peers

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gaissmai/bart"

	"github.com/postern-project/postern/host/internal/wgkey"
)

// Path is where a server's supervisor port serves the Table.
const Path = "/v1-postern/peers"

// A Peer is a node on the pod network. Fields may be added but never renamed.
type Peer struct {
	Name      string         `json:"name"`
	Addresses []netip.Addr   `json:"addresses"`
	PodCIDRs  []netip.Prefix `json:"podCIDRs"`
	// External is the node's node-external-ip, if pod traffic may be sent there.
	External []netip.Addr `json:"external,omitempty"`
	// Key is zero unless the backend is WireGuard, and for an agent that is too old for it.
	Key wgkey.Public `json:"key,omitzero"`
}

// Equal reports whether both say the same.
func (p Peer) Equal(o Peer) bool {
	return p.Name == o.Name && slices.Equal(p.Addresses, o.Addresses) && slices.Equal(p.PodCIDRs, o.PodCIDRs) &&
		slices.Equal(p.External, o.External) && p.Key == o.Key
}

// An update brings an agent from the version that it named to Version.
type update struct {
	Version string `json:"version"`
	// Backend is the server's flannel-backend. Older servers leave it out.
	Backend string `json:"backend,omitempty"`
	// Partial means that Peers and Gone are changes. Otherwise Peers is everyone.
	Partial bool     `json:"partial,omitempty"`
	Peers   []Peer   `json:"peers,omitempty"`
	Gone    []string `json:"gone,omitempty"`
}

// A Claim is what a Node says it holds. A kubelet can register with any pod CIDR.
type Claim struct {
	Peer
	Created time.Time
}

// Admit returns the claims that can be routed, and by name why each other one
// cannot. Of two that overlap, the older Node's is admitted.
func Admit(cluster []netip.Prefix, claims []Claim) (admitted []Peer, refused map[string]error) {
	claims = slices.SortedFunc(slices.Values(claims), func(a, b Claim) int {
		return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Name, b.Name))
	})
	refused = map[string]error{}
	var taken bart.Lite
	owners := map[wgkey.Public]string{}
	for _, claim := range claims {
		err := check(cluster, &taken, claim.Peer)
		if owner := owners[claim.Key]; owner != "" && claim.Key != (wgkey.Public{}) {
			err = fmt.Errorf("it has the WireGuard key of %s, as a copied disk would; delete agent/wireguard.key in its data directory, and restart it", owner)
		}
		if err != nil {
			refused[claim.Name] = err
			continue
		}
		owners[claim.Key] = claim.Name
		for _, cidr := range claim.PodCIDRs {
			taken.Insert(cidr)
		}
		admitted = append(admitted, claim.Peer)
	}
	return admitted, refused
}

func check(cluster []netip.Prefix, taken *bart.Lite, p Peer) error {
	for _, cidr := range p.PodCIDRs {
		inside := func(c netip.Prefix) bool { return c.Bits() <= cidr.Bits() && c.Contains(cidr.Addr()) }
		switch {
		case cidr != cidr.Masked() || !slices.ContainsFunc(cluster, inside):
			return fmt.Errorf("its pod CIDR %s is not a part of cluster-cidr; delete the Node, so that it gets a new one", cidr)
		case taken.OverlapsPrefix(cidr):
			return fmt.Errorf("its pod CIDR %s overlaps an older node's; delete the Node, so that it gets a new one", cidr)
		}
	}
	for _, addr := range p.Addresses {
		if slices.ContainsFunc(cluster, func(c netip.Prefix) bool { return c.Contains(addr) }) {
			return fmt.Errorf("its address %s lies inside cluster-cidr; set another node-ip", addr)
		}
	}
	return nil
}
