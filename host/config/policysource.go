package config

import (
	"fmt"
	"net/netip"
	"net/url"
	"path"
	"strings"

	"oras.land/oras-go/v2/registry"
)

const (
	ociScheme      = "oci://"
	plainOCIScheme = "oci+http://"
)

// PolicySource names a module in a registry, as oci://HOST/REPOSITORY:TAG or with @DIGEST.
type PolicySource string

// ParsePolicySource checks the form of a reference.
func ParsePolicySource(text string) (PolicySource, error) {
	s := PolicySource(text)
	const example = "such as oci://registry.example.com/policies/no-ssh:v1"
	host, _, _ := strings.Cut(s.Reference(), "/")
	switch _, err := registry.ParseReference(s.Reference()); {
	case strings.Contains(host, "@"):
		return "", fmt.Errorf("a reference holds no user or password; run docker login or cosign login, and write one %s", example)
	case !strings.HasPrefix(text, ociScheme) && !strings.HasPrefix(text, plainOCIScheme):
		return "", fmt.Errorf("%s is not a reference %s", quote(text), example)
	case err != nil:
		return "", fmt.Errorf("%s is not a reference %s: %w", quote(text), example, err)
	}
	return s, nil
}

// Reference is s without its scheme.
func (s PolicySource) Reference() string {
	_, reference, _ := strings.Cut(string(s), "://")
	return reference
}

func (s PolicySource) parts() registry.Reference {
	parts, _ := registry.ParseReference(s.Reference())
	return parts
}

// Name is the last part of the repository, without .wasm.
func (s PolicySource) Name() string {
	return strings.TrimSuffix(path.Base(s.parts().Repository), ".wasm")
}

// At returns the reference to a digest in the same repository.
func (s PolicySource) At(digest string) PolicySource {
	scheme, _, _ := strings.Cut(string(s), "://")
	return PolicySource(scheme + "://" + s.parts().Registry + "/" + s.parts().Repository + "@" + digest)
}

// PlainHTTP reports whether the registry is reached without TLS: on request, and on loopback.
func (s PolicySource) PlainHTTP() bool {
	host := (&url.URL{Host: s.parts().Registry}).Hostname()
	ip, _ := netip.ParseAddr(host)
	return strings.HasPrefix(string(s), plainOCIScheme) || host == "localhost" || ip.IsLoopback()
}
