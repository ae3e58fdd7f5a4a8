package controlplane

import (
	"os"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
)

// Hosts returns the names and addresses by which clients may know this server.
func Hosts(cfg *config.Config, node nodeinfo.Description, ports Ports) []string {
	hosts := slices.Concat([]string{"localhost", "127.0.0.1", "::1"}, node.Names(), cfg.TLSSAN)
	for _, ip := range append(node.IPs(), ports.Advertised, ports.Local(0).Addr()) {
		hosts = append(hosts, ip.String())
	}
	if name, err := os.Hostname(); err == nil && nodeinfo.ValidateName(strings.ToLower(name)) == nil {
		hosts = append(hosts, strings.ToLower(name))
	}
	return hosts
}

// certificates are those of the Kubernetes programs and of their clients on this machine.
type certificates struct {
	serving, kubeletClient, frontProxy *pki.Leaf
	admin, postern, manager, scheduler *pki.Leaf
}

const frontProxyName = "system:auth-proxy"

func newCertificates(p Params) (*certificates, error) {
	hosts := append(Hosts(p.Config, p.Node, p.Ports),
		"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc."+p.Config.ClusterDomain)
	for _, cidr := range p.Config.ServiceCIDR {
		hosts = append(hosts, cidr.Masked().Addr().Next().String())
	}
	client := func(name string, groups ...string) pki.Spec {
		return pki.Spec{CommonName: name, Organizations: groups, Client: true}
	}
	// This group needs no role binding, and so no write that a webhook could block.
	const masters = "system:masters"
	c, a := &certificates{}, p.Authorities
	for _, want := range []struct {
		leaf **pki.Leaf
		name string
		ca   *pki.CA
		spec pki.Spec
	}{
		{&c.serving, "serving-kube-apiserver", a.Server, pki.Spec{CommonName: "kube-apiserver", Hosts: hosts, Server: true}},
		{&c.kubeletClient, "client-kube-apiserver", a.Client, client("system:apiserver", masters)},
		{&c.frontProxy, "client-auth-proxy", a.RequestHeader, client(frontProxyName)},
		{&c.admin, "client-admin", a.Client, client("system:admin", masters)},
		{&c.postern, "client-postern", a.Client, client("system:postern", masters)},
		{&c.manager, "client-controller", a.Client, client("system:kube-controller-manager")},
		{&c.scheduler, "client-scheduler", a.Client, client("system:kube-scheduler")},
	} {
		var err error
		if *want.leaf, err = p.Keeper.Ensure(want.name, want.ca, want.spec); err != nil {
			return nil, err
		}
	}
	return c, nil
}
