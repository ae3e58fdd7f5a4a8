package controlplane

import (
	"cmp"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/http/httpproxy"

	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/nodeinfo"
)

// proxyExceptions returns the destinations that a program must reach without the machine's HTTP proxy.
func (c *ControlPlane) proxyExceptions(program string, flags cmdline.Flags) []string {
	cfg := c.cfg
	inside := []string{".svc", "." + cfg.ClusterDomain, nodeinfo.JoinCIDRs(slices.Concat(cfg.ClusterCIDR, cfg.ServiceCIDR)), c.ports.Direct().Addr().String()}
	if program != apiServer {
		return inside
	}
	// A node may have any address or name. The API server's connections go to the egress socket,
	// which knows the nodes, so it needs no proxy of its own, except to ask an OIDC issuer for its keys.
	if !issuerNeedsProxy(flags) {
		return []string{"*"}
	}
	if first, _, _ := strings.Cut(flags.Value("kubelet-preferred-address-types"), ","); !strings.HasSuffix(first, "IP") {
		c.log.Warn("The API server will reach the OIDC issuer without the proxy, since it dials kubelets by name and those must not go there; " +
			"put an IP type first in kubelet-preferred-address-types")
		return []string{"*"}
	}
	for _, endpoint := range flags.List("etcd-servers") {
		if u, err := url.Parse(endpoint); err == nil {
			inside = append(inside, u.Hostname())
		}
	}
	return append(inside, "0.0.0.0/0", "::/0")
}

func issuerNeedsProxy(flags cmdline.Flags) bool {
	issuers := []string{flags.Value("oidc-issuer-url")}
	authentication, _ := readAuthentication(flags) // apiServerFlags has reported any error
	for _, jwt := range authentication.JWT {
		if jwt.Issuer.EgressSelectorType == "" {
			issuers = append(issuers, cmp.Or(jwt.Issuer.DiscoveryURL, jwt.Issuer.URL))
		}
	}
	proxyFor := httpproxy.FromEnvironment().ProxyFunc()
	return slices.ContainsFunc(issuers, func(issuer string) bool {
		u, err := url.Parse(issuer)
		if err != nil {
			return false
		}
		proxy, _ := proxyFor(u)
		return proxy != nil
	})
}
