package attach

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
)

const (
	nodeHeader  = "Postern-Node"
	allowHeader = "Postern-Allow"
	// MaxAllowBytes keeps a Claim well inside the supervisor's limit on headers.
	MaxAllowBytes = 16 << 10
)

// A Claim is what an agent says of itself with each request. Its credential must bear it out.
type Claim struct {
	Node string
	// Allow is its egress-allow, by which a server chooses relays.
	Allow []config.AllowRule
}

// Header returns the claim as an agent sends it.
func (c Claim) Header() (http.Header, error) {
	rules := make([]string, len(c.Allow))
	for i, rule := range c.Allow {
		rules[i] = rule.String()
	}
	allow := strings.Join(rules, " ")
	if len(allow) > MaxAllowBytes {
		return nil, fmt.Errorf("egress-allow takes %d bytes, and the limit is %d; use fewer and wider networks", len(allow), MaxAllowBytes)
	}
	return http.Header{nodeHeader: {c.Node}, allowHeader: {allow}}, nil
}

// ReadClaim leaves out a rule that it cannot read, so that a newer agent may send newer ones.
func ReadClaim(header http.Header) (Claim, error) {
	c, allow := Claim{Node: header.Get(nodeHeader)}, header.Get(allowHeader)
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
