package leases

import (
	"net/netip"
	"slices"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/routes"
)

// maxNetworks keeps the list inside a handshake's header. Agents know their own pods without it.
const maxNetworks = 128

type source struct {
	*Roster
	index *routes.Index
}

// PodNetworks is cluster-cidr, or without it the nodes' pod CIDRs and not an address more.
func (s source) PodNetworks(cfg *config.Config) (all []netip.Prefix) {
	if len(cfg.ClusterCIDR) > 0 {
		return cfg.ClusterCIDR
	}
	if all = merge(s.index.PodCIDRs()); len(all) > maxNetworks {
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
