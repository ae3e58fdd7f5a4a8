package nodesync

import (
	"errors"
	"log/slog"

	"github.com/postern-project/postern/host/internal/wgkey"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/host/routes"
)

// withBackendFields adds to each claim what the backend needs besides: external addresses, and the WireGuard key.
func (p Publisher) withBackendFields(claims []peers.Claim, keys *keyCache) []peers.Claim {
	wireGuard := podnet.Backend(p.Table.Backend) == podnet.WireGuard
	keys.former, keys.present = keys.present, map[keyClaim]wgkey.Public{}
	for i := range claims {
		peer := &claims[i].Peer
		d, _ := p.Joined.Description(peer.Name)
		if wireGuard || p.ExternalIP {
			for _, ip := range d.ExternalIPs {
				// A server's address may be shared by the nodes behind its NAT.
				if p.Index == nil || usable(p.Index.CheckAddress(peer.Name, ip)) {
					peer.External = append(peer.External, ip)
				}
			}
		}
		if wireGuard {
			peer.Key = keys.verify(keyClaim{peer.Name, string(d.WireGuardKey)})
		}
	}
	return claims
}

func usable(refusal error) bool { return refusal == nil || errors.Is(refusal, routes.ErrServerAddress) }

type keyClaim struct{ node, signed string }

// A keyCache spares each pass over the nodes a signature check for every one of them.
type keyCache struct {
	log             *slog.Logger
	former, present map[keyClaim]wgkey.Public
}

// verify returns the zero key for a node that has proved none. It stays listed, so that the others can name it.
func (c *keyCache) verify(claim keyClaim) wgkey.Public {
	key, known := c.former[claim]
	if !known {
		var err error
		if key, err = wgkey.Verify(claim.node, []byte(claim.signed)); err != nil {
			c.log.Error("A node has sent no valid WireGuard key, so its pods are cut off; if its agent is too old for wireguard-native, upgrade it", "node", claim.node)
		}
	}
	c.present[claim] = key
	return key
}
