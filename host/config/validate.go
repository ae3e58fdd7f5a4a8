package config

import (
	"fmt"
	"net/netip"
	"slices"
	"time"
)

const minCertificateLifetime = 10 * time.Second

// validate checks keys against one another.
func (c *Config) validate() []error {
	var faults []error
	refuse := func(key, format string, args ...any) {
		faults = append(faults, fmt.Errorf("%s: %s", c.given[key].At.about(key), fmt.Sprintf(format, args...)))
	}
	if !oneOfEachFamily(c.NodeIP) {
		refuse("node-ip", "takes at most one IPv4 and one IPv6 address")
	}
	for key, addrs := range map[string][]netip.Addr{"node-ip": c.NodeIP, "node-external-ip": c.NodeExternalIP, "advertise-address": {c.AdvertiseAddress}} {
		if i := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.IsUnspecified() || a.IsMulticast() }); i >= 0 {
			refuse(key, "%s is not the address of one host; name the one that others reach, or leave the key out", addrs[i])
		}
	}
	c.validateAttachment(refuse)
	if c.NodeAutonomy && !c.Attached() && (c.Role != RoleAgent || c.DisableKubelet) {
		c.warnf("%s is ignored: it is for an agent that runs its kubelet", c.given["node-autonomy"].At.about("node-autonomy"))
	}
	c.validateArgs(refuse)
	if c.Role == RoleAgent {
		if c.Server == "" && !c.source.elsewhere {
			refuse("server", "an agent needs a server to join; set it, as in --server https://192.0.2.10:6443")
		}
		return faults
	}
	c.validateNetworks(refuse)
	c.validateDatastore(refuse)
	c.warnOfMisspeltComponents()
	if c.CertificateLifetime < minCertificateLifetime {
		refuse("certificate-lifetime", "must be at least %s", minCertificateLifetime)
	}
	if c.EgressControlPlaneSocket == c.EgressSocket || c.EgressControlPlaneSocket == c.EgressGRPCSocket {
		refuse("egress-controlplane-socket", "is the same path as another egress socket; choose another")
	}
	if c.EgressGRPCSocket == c.EgressSocket {
		refuse("egress-grpc-socket", "is the same path as egress-socket; choose another")
	}
	return faults
}

type refuser func(key, format string, args ...any)

func (c *Config) validateNetworks(refuse refuser) {
	pods, services := firstAddrs(c.ClusterCIDR), firstAddrs(c.ServiceCIDR)
	// An attached cluster's networks are its own affair.
	if c.Attached() {
		return
	}
	switch {
	case !oneOfEachFamily(pods):
		refuse("cluster-cidr", "takes at most one IPv4 and one IPv6 network")
	case !oneOfEachFamily(services):
		refuse("service-cidr", "takes at most one IPv4 and one IPv6 network")
	case pods[0].Is4() != services[0].Is4():
		refuse(c.firstSet("cluster-cidr", "service-cidr"), "cluster-cidr starts with %s and service-cidr with %s; both must start with the same IP family", c.ClusterCIDR[0], c.ServiceCIDR[0])
	}
	for _, network := range c.ServiceCIDR {
		if i := slices.IndexFunc(c.ClusterCIDR, network.Overlaps); i >= 0 {
			refuse(c.firstSet("service-cidr", "cluster-cidr"), "service-cidr %s overlaps cluster-cidr %s; move one of them", network, c.ClusterCIDR[i])
		}
	}
	for _, addr := range c.ClusterDNS {
		switch {
		case slices.ContainsFunc(c.ServiceCIDR, func(p netip.Prefix) bool { return p.Contains(addr) }):
		case !c.IsSet("cluster-dns"):
			refuse("service-cidr", "too small to hold the DNS Service at its tenth address; widen it, or set cluster-dns")
		case !slices.Contains(c.Disable, "coredns"):
			refuse("cluster-dns", "%s is outside service-cidr; choose an address in it, or add coredns to disable", addr)
		}
	}
}

func (c *Config) validateDatastore(refuse refuser) {
	if c.ClusterResetRestorePath != "" && !c.ClusterReset {
		refuse("cluster-reset-restore-path", "restores only together with --cluster-reset; add that flag")
	}
	if len(c.DatastoreEndpoint) > 0 {
		if c.ClusterInit {
			refuse("cluster-init", "starts the embedded etcd, but datastore-endpoint names an external one; remove one of the two")
		}
		if c.ClusterReset {
			refuse("cluster-reset", "works on the embedded etcd only, and datastore-endpoint is set; to restore a snapshot into the embedded etcd, "+
				"remove datastore-endpoint first; to keep the external etcd, restore it with etcdutl")
		}
	}
	if (c.DatastoreCertFile == "") != (c.DatastoreKeyFile == "") {
		refuse(c.firstSet("datastore-certfile", "datastore-keyfile"), "set both datastore-certfile and datastore-keyfile, or neither")
	}
	c.validateS3(refuse)
}

// components are the values of disable that k3s knows. Any other names a manifest.
var components = []string{"coredns", "servicelb", "traefik", "local-storage", "metrics-server", "runtimes"}

func (c *Config) warnOfMisspeltComponents() {
	for _, name := range c.Disable {
		if near, alike := Nearest(name, components); alike && near != name {
			c.warnf("%s: %s is taken as the name of a manifest; did you mean %s?", c.given["disable"].At.about("disable"), quote(name), near)
		}
	}
}

// firstSet picks, of two keys at odds, one that the user wrote.
func (c *Config) firstSet(a, b string) string {
	if c.IsSet(a) {
		return a
	}
	return b
}

func firstAddrs(networks []netip.Prefix) []netip.Addr {
	addrs := make([]netip.Addr, len(networks))
	for i, network := range networks {
		addrs[i] = network.Addr()
	}
	return addrs
}

func oneOfEachFamily(addrs []netip.Addr) bool {
	return len(addrs) < 2 || len(addrs) == 2 && addrs[0].Is4() != addrs[1].Is4()
}
