package agent

import (
	"crypto/tls"

	"github.com/postern-project/postern/host/join"
)

// A poller is the client that Get last used, and the certificate that its connection was made with.
type poller struct {
	client      *join.Client
	certificate *tls.Certificate
}

// pollingClient stays the same until the server or the certificate changes.
func (n *Node) pollingClient(address string) *join.Client {
	id, p := n.identity.Load(), n.poller.Load()
	if p == nil || p.client.Address != address || p.certificate != id.certificate {
		p = &poller{join.NewPollingClient(address, id.ca, id.certificate), id.certificate}
		n.poller.Store(p)
	}
	return p.client
}
