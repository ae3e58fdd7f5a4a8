// Package nodeinfo holds what a node says about itself when it joins, and the
// checks that a server applies before it believes any of it.
package nodeinfo

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Limits on a Description. It is stored in the datastore and copied to a Node
// and a certificate, so a node must not be able to make it large.
const (
	MaxAddresses       = 16 // in each list
	MaxAnnotationBytes = 16 << 10
	maxKeyBytes        = 256
)

// Description is a node's own account of its name and addresses. Its JSON form
// is sent at every join and stored, so fields may be added but never renamed.
type Description struct {
	Name        string       `json:"name"`
	InternalIPs []netip.Addr `json:"internalIPs,omitempty"`
	ExternalIPs []netip.Addr `json:"externalIPs,omitempty"`
	InternalDNS []string     `json:"internalDNS,omitempty"`
	ExternalDNS []string     `json:"externalDNS,omitempty"`
	// Annotations holds AnnotationArgs and AnnotationEnv. A server ignores any
	// other key, so that a newer agent can still join an older server.
	Annotations map[string]string `json:"annotations,omitempty"`
	// TunnelOnly means that someone else runs the kubelet and owns the Node.
	TunnelOnly bool `json:"tunnelOnly,omitempty"`
	// Autonomous means that the node runs its pods without a link, so they are not to be evicted.
	Autonomous bool `json:"autonomous,omitempty"`
	// PodTrafficIPs are those of flannel-iface, if InternalIPs are on another interface.
	PodTrafficIPs []netip.Addr `json:"podTrafficIPs,omitempty"`
	// ExternalCloud means that the operator has told the kubelet to wait for a cloud controller.
	ExternalCloud bool `json:"externalCloud,omitempty"`
	// WireGuardKey is the node's public key, signed for its name. The agent adds it.
	WireGuardKey []byte `json:"wireGuardKey,omitempty"`
}

// Validate reports the first thing in d that no honest node would send. Errors
// name the configuration key that the value came from.
func (d Description) Validate() error {
	if err := ValidateName(d.Name); err != nil {
		return err
	}
	if len(d.InternalIPs) == 0 && !d.TunnelOnly {
		return errors.New("node-ip is empty: set it to an address of this machine")
	}
	for _, err := range []error{
		validateIPs("node-ip", d.InternalIPs),
		validateIPs("node-external-ip", d.ExternalIPs),
		validateIPs("flannel-iface", d.PodTrafficIPs),
		validateDNS("node-internal-dns", d.InternalDNS),
		validateDNS("node-external-dns", d.ExternalDNS),
	} {
		if err != nil {
			return err
		}
	}
	if len(d.WireGuardKey) > maxKeyBytes {
		return fmt.Errorf("the node's WireGuard key takes %d bytes, and the limit is %d", len(d.WireGuardKey), maxKeyBytes)
	}
	size := 0
	for key, value := range d.Annotations {
		size += len(key) + len(value)
	}
	if size > 3*MaxAnnotationBytes {
		return fmt.Errorf("the node's annotations take %d bytes, and the limit is %d", size, 3*MaxAnnotationBytes)
	}
	return nil
}

// ValidateName checks that name can be the name of a Node.
func ValidateName(name string) error {
	if !isDNSName(name) {
		return fmt.Errorf("node-name %.80q is not valid: use at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end", name)
	}
	return nil
}

// IPs returns the internal addresses, then the external ones, without repeats.
func (d Description) IPs() []netip.Addr {
	return distinct(slices.Concat(d.InternalIPs, d.ExternalIPs))
}

// PodNetworkAddresses returns where other nodes send the traffic of this node's pods.
func (d Description) PodNetworkAddresses() []netip.Addr {
	if len(d.PodTrafficIPs) > 0 {
		return d.PodTrafficIPs
	}
	return d.InternalIPs
}

// Names returns the node's name, then its DNS names, without repeats.
func (d Description) Names() []string {
	return distinct(slices.Concat([]string{d.Name}, d.InternalDNS, d.ExternalDNS))
}

// Equal reports whether both descriptions say the same.
func (d Description) Equal(o Description) bool {
	return d.Name == o.Name && d.TunnelOnly == o.TunnelOnly && d.Autonomous == o.Autonomous &&
		d.ExternalCloud == o.ExternalCloud && slices.Equal(d.PodTrafficIPs, o.PodTrafficIPs) &&
		slices.Equal(d.InternalIPs, o.InternalIPs) && slices.Equal(d.ExternalIPs, o.ExternalIPs) &&
		slices.Equal(d.InternalDNS, o.InternalDNS) && slices.Equal(d.ExternalDNS, o.ExternalDNS) &&
		maps.Equal(d.Annotations, o.Annotations) && slices.Equal(d.WireGuardKey, o.WireGuardKey)
}

func validateIPs(key string, ips []netip.Addr) error {
	if len(ips) > MaxAddresses {
		return fmt.Errorf("%s has %d addresses: give at most %d", key, len(ips), MaxAddresses)
	}
	for _, ip := range ips {
		if ip.Zone() != "" || ip.Is4In6() || !ip.IsGlobalUnicast() && !ip.IsLoopback() {
			return fmt.Errorf("%s %.80q cannot be a node's address: give a plain unicast address that is not link-local, such as 192.0.2.5", key, ip)
		}
	}
	return nil
}

func validateDNS(key string, names []string) error {
	if len(names) > MaxAddresses {
		return fmt.Errorf("%s has %d names: give at most %d", key, len(names), MaxAddresses)
	}
	for _, name := range names {
		if _, err := netip.ParseAddr(name); err == nil {
			return fmt.Errorf("%s %.80q is an address, not a name: move it to %s", key, name, ipKeyFor[key])
		}
		if !isDNSName(name) {
			return fmt.Errorf("%s %.80q is not a DNS name: use letters, digits, '-' and '.', as in node1.example.com", key, name)
		}
	}
	return nil
}

var ipKeyFor = map[string]string{"node-internal-dns": "node-ip", "node-external-dns": "node-external-ip"}

func isDNSName(name string) bool { return len(validation.IsDNS1123Subdomain(name)) == 0 }

// canonicalNames spells names as Kubernetes and certificates want them.
func canonicalNames(names []string) []string {
	var out []string
	for _, name := range names {
		out = append(out, strings.TrimSuffix(strings.ToLower(strings.TrimSpace(name)), "."))
	}
	return distinct(out)
}

func distinct[T comparable](list []T) []T {
	var out []T
	for _, v := range list {
		if !slices.Contains(out, v) {
			out = append(out, v)
		}
	}
	return out
}
