package leases

import (
	"net/netip"
	"slices"

	"github.com/postern-project/postern/host/routes"
)

// maxNetworks keeps the list inside a handshake's header. Agents know their own pods without it.
const maxNetworks = 128

// podNetworks stands in for cluster-cidr: the nodes' pod CIDRs, and not an address more.
func podNetworks(nodes []*routes.Node) []netip.Prefix {
	var all []netip.Prefix
	for _, node := range nodes {
		all = append(all, node.PodCIDRs...)
	}
	if all = merge(all); len(all) > maxNetworks {
		return nil
	}
	return all
}

// merge returns the fewest prefixes that cover the same addresses.
func merge(prefixes []netip.Prefix) (merged []netip.Prefix) {
	for i, p := range prefixes {
		prefixes[i] = p.Masked()
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	for _, p := range prefixes {
		if len(merged) > 0 && merged[len(merged)-1].Overlaps(p) {
			continue
		}
		for len(merged) > 0 {
			last := merged[len(merged)-1]
			parent, err := p.Addr().Prefix(p.Bits() - 1)
			if err != nil || last.Bits() != p.Bits() || !parent.Contains(last.Addr()) {
				break
			}
			merged, p = merged[:len(merged)-1], parent
		}
		merged = append(merged, p)
	}
	return merged
}
