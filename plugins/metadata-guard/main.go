// Command metadata-guard keeps the control plane away from link-local addresses
// and from the clouds' metadata services, which hand out credentials.
package main

import (
	"net/netip"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/settings"
)

// Settings adjust the built-in list.
type Settings struct {
	// Allow makes exceptions, and outranks everything else.
	Allow settings.Networks `json:"allow"`
	// Deny lists further networks.
	Deny settings.Networks `json:"deny"`
}

var (
	// The metadata services that are not link-local.
	metadata = settings.Networks{
		netip.MustParsePrefix("fd00:ec2::/64"),      // AWS
		netip.MustParsePrefix("fd20:ce::254/128"),   // Google Cloud
		netip.MustParsePrefix("168.63.129.16/32"),   // Azure
		netip.MustParsePrefix("100.100.100.200/32"), // Alibaba Cloud
		netip.MustParsePrefix("192.0.0.192/32"),     // Oracle Cloud
	}
	// A later module may tunnel a name, and then its address is never seen here.
	metadataNames = settings.Domains{"metadata", "metadata.google.internal", "metadata.goog", "instance-data", "instance-data.ec2.internal"}

	nat64 = netip.MustParsePrefix("64:ff9b::/96")
)

func init() {
	settings.Register(func(s Settings) (sdk.Policy, error) { return s.decide, nil })
	sdk.ReuseRequests()
}

func (s Settings) decide(r *sdk.Request) sdk.Decision {
	ip := behindNAT64(r.IP)
	switch {
	case !ip.IsValid() && metadataNames.Contains(r.Host):
		return sdk.Deny(r.Host + " is a cloud's metadata service")
	case s.Allow.Contains(ip) || s.Allow.Contains(r.IP):
		return sdk.Pass()
	case ip.IsLinkLocalUnicast():
		return sdk.Deny(ip.String() + " is a link-local address")
	case metadata.Contains(ip):
		return sdk.Deny(ip.String() + " is a cloud's metadata service")
	case s.Deny.Contains(ip) || s.Deny.Contains(r.IP):
		return sdk.Deny(ip.String() + " is in a denied network")
	}
	return sdk.Pass()
}

// behindNAT64 returns the IPv4 address that a translator would dial for ip.
func behindNAT64(ip netip.Addr) netip.Addr {
	if !nat64.Contains(ip) {
		return ip
	}
	bytes := ip.As16()
	return netip.AddrFrom4([4]byte(bytes[12:]))
}

func main() {}
