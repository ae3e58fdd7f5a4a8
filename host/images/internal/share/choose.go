package share

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
)

// A place is where a node stands in the network.
type place struct {
	router string
	// seenAt is its address as a server sees it.
	seenAt netip.Addr
	// routed means that no NAT lies between it and the server.
	routed bool
}

// nearness is 0 for two nodes that are not worth a try at a direct connection.
// Each sign can mislead: sites share an address behind a balancer, and virtual routers a hardware address.
func (p place) nearness(other place) (score int) {
	if p.router != "" && p.router == other.router {
		score += 4
	}
	if p.seenAt.IsValid() && p.seenAt == other.seenAt {
		score += 2
	}
	if p.routed && other.routed {
		score++
	}
	return score
}

// A candidate is a node that has some content, or is downloading it.
type candidate struct {
	*member
	preference int
	// began is zero if it has all of it.
	began time.Time
}

// rank sorts the best first. Equals come in an order of the asker's own, which spreads the load.
func rank(candidates []candidate, asker key) {
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.preference, a.preference), a.began.Compare(b.began), cmp.Compare(a.key^asker, b.key^asker))
	})
}

// relayPreference spares the uplinks of sites.
func (m *member) relayPreference() int {
	switch {
	case m.server:
		return 2
	case m.place.routed:
		return 1
	}
	return 0
}

var errNoTag = errors.New("no node has that tag")

// A vote is one node's word on a tag.
type vote struct {
	resolution
	server bool
}

// elect believes servers' own nodes before all others, and then only a majority, so that one node cannot overrule another.
func elect(votes []vote) (resolution, error) {
	if slices.ContainsFunc(votes, func(v vote) bool { return v.server }) {
		votes = slices.DeleteFunc(slices.Clone(votes), func(v vote) bool { return !v.server })
	}
	if len(votes) == 0 {
		return resolution{}, errNoTag
	}
	counts := map[digest.Digest]int{}
	for _, v := range votes {
		if counts[v.Digest]++; 2*counts[v.Digest] > len(votes) {
			return v.resolution, nil
		}
	}
	other := votes[slices.IndexFunc(votes, func(v vote) bool { return v.Digest != votes[0].Digest })]
	return resolution{}, fmt.Errorf("nodes such as %s and %s have different images under that tag; name the image by digest, or remove the wrong one", votes[0].Node, other.Node)
}
