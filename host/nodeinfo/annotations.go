package nodeinfo

import (
	"crypto/sha256"
	"encoding/base32"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
)

// The annotations that a server keeps on a Node. They have k3s's names, so
// that operators' scripts carry over.
const (
	AnnotationHostname    = "k3s.io/hostname"
	AnnotationInternalIP  = "k3s.io/internal-ip"
	AnnotationExternalIP  = "k3s.io/external-ip"
	AnnotationInternalDNS = "k3s.io/internal-dns"
	AnnotationExternalDNS = "k3s.io/external-dns"
	AnnotationArgs        = "k3s.io/node-args"
	AnnotationEnv         = "k3s.io/node-env"
	AnnotationConfigHash  = "k3s.io/node-config-hash"
)

// NodeAnnotations returns every annotation above. An empty value means that
// the Node must not carry that key. Only the arguments and the environment are
// taken from d.Annotations, and only if they have the promised shape.
func (d Description) NodeAnnotations() map[string]string {
	args, env := d.Annotations[AnnotationArgs], d.Annotations[AnnotationEnv]
	if !isJSONOf[[]string](args) {
		args = ""
	}
	if !isJSONOf[map[string]string](env) {
		env = ""
	}
	hash := ""
	if args != "" && env != "" {
		sum := sha256.Sum256([]byte(args + env))
		hash = base32.StdEncoding.EncodeToString(sum[:])
	}
	return map[string]string{
		AnnotationHostname:    d.Name,
		AnnotationInternalIP:  JoinIPs(d.InternalIPs),
		AnnotationExternalIP:  JoinIPs(d.ExternalIPs),
		AnnotationInternalDNS: strings.Join(d.InternalDNS, ","),
		AnnotationExternalDNS: strings.Join(d.ExternalDNS, ","),
		AnnotationArgs:        args,
		AnnotationEnv:         env,
		AnnotationConfigHash:  hash,
	}
}

// JoinIPs joins addresses with commas.
func JoinIPs(ips []netip.Addr) string { return commaJoined(ips) }

// JoinCIDRs joins networks with commas.
func JoinCIDRs(cidrs []netip.Prefix) string { return commaJoined(cidrs) }

func commaJoined[T netip.Addr | netip.Prefix](values []T) string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = fmt.Sprint(value)
	}
	return strings.Join(texts, ",")
}

func isJSONOf[T []string | map[string]string](text string) bool {
	var value T
	return len(text) <= MaxAnnotationBytes && json.Unmarshal([]byte(text), &value) == nil && value != nil
}
