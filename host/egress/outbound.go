package egress

import (
	"net/netip"
	"net/url"
	"strings"

	"github.com/postern-project/postern/host/internal/webproxy"
	"github.com/postern-project/postern/sdk"
)

// proxyFor returns the proxy of HTTPS_PROXY for a direct dial that leaves the
// cluster, and nil for one that stays inside or that NO_PROXY lists.
func (a *attempt) proxyFor(p candidate) (*url.URL, error) {
	if !a.useProxy || p.Kind != sdk.KindOther || p.service != nil || len(p.Rivals) > 0 || a.inside(p) {
		return nil, nil
	}
	proxy, err := webproxy.For(target{host: a.asked.host, port: p.Port}.String())
	if proxy != nil && p.IP.IsValid() {
		return webproxy.For(netip.AddrPortFrom(p.IP, p.Port).String())
	}
	return proxy, err
}

// inside asks the index anew, since the controlplane selection's facts leave nodes and pods out.
func (a *attempt) inside(p candidate) bool {
	if name := a.asked.host; strings.HasSuffix(name, ".svc") || strings.HasSuffix(name, "."+a.clusterDomain) {
		return true
	}
	if !p.IP.IsValid() {
		return false
	}
	// A node that claims a public address must not cut a webhook off from the proxy.
	if m := a.index.Lookup(netip.AddrPortFrom(p.IP, p.Port)); p.IP.IsPrivate() && (m.Kind != sdk.KindOther || len(m.Rivals) > 0) {
		return true
	}
	// What no node may have is this host's own, a server's, a Service's or a pod's.
	return a.index.CheckAddress("", p.IP) != nil
}
