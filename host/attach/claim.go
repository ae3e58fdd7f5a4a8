package attach

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/postern-project/postern/host/attach/internal/handshake"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
)

// MaxAllowBytes keeps a Claim well inside the supervisor's limit on headers.
const MaxAllowBytes = handshake.MaxAllowBytes

// A Claim is what an agent says of itself with each request. Its credential must bear it out.
type Claim struct {
	Node string
	// Allow is its egress-allow, by which a server chooses relays.
	Allow []config.AllowRule
}

// Header returns the claim as an agent sends it.
func (c Claim) Header() (http.Header, error) { return handshake.Claim(c.Node, c.Allow) }

// ReadClaim leaves out a rule that it cannot read, so that a newer agent may send newer ones.
func ReadClaim(header http.Header) (Claim, error) {
	c, allow := Claim{Node: header.Get(handshake.NodeHeader)}, header.Get(handshake.AllowHeader)
	if c.Node == "" {
		return c, errors.New("this server is attached to a cluster that it does not run; set kubeconfig on the agent too")
	}
	if len(allow) > MaxAllowBytes {
		return c, fmt.Errorf("the agent's egress-allow is longer than %d bytes", MaxAllowBytes)
	}
	for text := range strings.FieldsSeq(allow) {
		if rule, err := config.ParseAllowRule(text); err == nil {
			c.Allow = append(c.Allow, rule)
		}
	}
	return c, nodeinfo.ValidateName(c.Node)
}
