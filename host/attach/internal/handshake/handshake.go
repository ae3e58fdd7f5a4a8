// Package handshake is the part of package attach that an agent links.
package handshake

import (
	"crypto/x509"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/config"
)

// What an agent says of itself, and its limit.
const (
	NodeHeader    = "Postern-Node"
	AllowHeader   = "Postern-Allow"
	MaxAllowBytes = 16 << 10
)

// UnknownServer is the ID that stands for the servers that a list may lack.
const UnknownServer = "*"

// Claim returns the headers by which an agent names its node and its egress-allow.
func Claim(node string, allowed []config.AllowRule) (http.Header, error) {
	rules := make([]string, len(allowed))
	for i, rule := range allowed {
		rules[i] = rule.String()
	}
	allow := strings.Join(rules, " ")
	if len(allow) > MaxAllowBytes {
		return nil, fmt.Errorf("egress-allow takes %d bytes, and the limit is %d; use fewer and wider networks", len(allow), MaxAllowBytes)
	}
	return http.Header{NodeHeader: {node}, AllowHeader: {allow}}, nil
}

// OfNode reports whether Kubernetes takes the certificate for a node's.
func OfNode(cert *x509.Certificate) bool {
	return slices.Contains(cert.Subject.Organization, "system:nodes")
}

// Verify checks a peer's chain, taking all but its first certificate for intermediates.
func Verify(chain []*x509.Certificate, options x509.VerifyOptions) error {
	options.Intermediates = x509.NewCertPool()
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	_, err := chain[0].Verify(options)
	return err
}
