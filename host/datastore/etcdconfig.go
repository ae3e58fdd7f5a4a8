package datastore

import (
	"crypto/x509"
	"flag"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
)

const (
	clientPort  = 2379
	peerPort    = 2380
	metricsPort = 2381

	watchProgressEvery = 5 * time.Second

	peerCommonName = "etcd-peer"
	// clientHostname is in the client certificate of every server, for etcd's client-cert-allowed-hostname.
	clientHostname = "localhost"
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func urlsAt(scheme string, port uint16, ips ...netip.Addr) (urls []url.URL) {
	for _, ip := range slices.Compact(ips) {
		urls = append(urls, url.URL{Scheme: scheme, Host: netip.AddrPortFrom(ip, port).String()})
	}
	return urls
}

// memberConfig returns the configuration of this server's member, less its certificates and its cluster.
func memberConfig(cfg *config.Config, dir datadir.Dir, node nodeinfo.Description) (ec *embed.Config, warnings []string, err error) {
	ip := loopback
	if len(node.InternalIPs) > 0 {
		ip = node.InternalIPs[0]
	}
	ec = embed.NewConfig()
	var set *flag.FlagSet
	if len(cfg.EtcdArg) > 0 {
		set = etcdFlags(ec)
	}
	ec.Name, ec.Dir = node.Name, dir.Etcd()
	ec.ListenClientUrls, ec.AdvertiseClientUrls = urlsAt("https", clientPort, loopback, ip), urlsAt("https", clientPort, ip)
	ec.ListenPeerUrls, ec.AdvertisePeerUrls = urlsAt("https", peerPort, loopback, ip), urlsAt("https", peerPort, ip)
	// With HTTP on a port of its own, gRPC skips net/http, whose scheduling can starve watches.
	ec.ListenClientHttpUrls = urlsAt("https", 0, loopback)
	ec.ListenMetricsUrls = urlsAt("http", metricsPort, loopback)
	if cfg.EtcdExposeMetrics {
		ec.ListenMetricsUrls = urlsAt("http", metricsPort, loopback, ip)
	}
	ec.EnableGRPCGateway = false
	// Ride out a slow disk or a busy host without an election.
	ec.TickMs, ec.ElectionMs = 200, 2000
	// These notices keep the API server's watches on quiet resources ahead of compaction.
	ec.WatchProgressNotifyInterval = watchProgressEvery
	// A host with several addresses may dial from any of them. The peer CA signs nothing but members.
	ec.PeerTLSInfo.SkipClientSANVerify = true
	if set != nil {
		if warnings, err = applyArgs(ec, set, cfg); err != nil {
			return nil, nil, err
		}
	}
	ec.InitialCluster = ec.InitialClusterFromName(ec.Name)
	return ec, warnings, nil
}

// localEndpoint is where this host's own clients connect.
func localEndpoint(ec *embed.Config) string {
	for _, u := range ec.ListenClientUrls {
		if ip, err := netip.ParseAddr(u.Hostname()); err == nil && (ip.IsLoopback() || ip.IsUnspecified()) {
			if ip.IsUnspecified() {
				u.Host = loopback.String() + ":" + u.Port()
			}
			return u.String()
		}
	}
	return ec.ListenClientUrls[0].String()
}

// certificates are the embedded member's.
type certificates struct{ server, peer, client *pki.Leaf }

func (c certificates) roots() [2]*x509.CertPool {
	return [2]*x509.CertPool{c.server.CA.Pool(), c.peer.CA.Pool()}
}

// secure issues the member's certificates and has etcd demand one of everybody else.
func secure(ec *embed.Config, keeper *pki.Keeper, cas *pki.Authorities) (c certificates, err error) {
	hosts := []string{"localhost", loopback.String(), "::1"}
	for _, u := range slices.Concat(ec.ListenClientUrls, ec.AdvertiseClientUrls, ec.AdvertisePeerUrls) {
		hosts = append(hosts, u.Hostname())
	}
	if c.server, err = keeper.Ensure("etcd/server-client", cas.EtcdServer, pki.Spec{CommonName: "etcd-server", Hosts: hosts, Server: true, Client: true}); err != nil {
		return c, err
	}
	if c.peer, err = keeper.Ensure("etcd/peer-server-client", cas.EtcdPeer, pki.Spec{CommonName: peerCommonName, Hosts: hosts, Server: true, Client: true}); err != nil {
		return c, err
	}
	if c.client, err = keeper.Ensure("etcd/client", cas.EtcdServer, pki.Spec{CommonName: "etcd-client", Hosts: []string{clientHostname}, Client: true}); err != nil {
		return c, err
	}
	for info, leaf := range map[*transport.TLSInfo]*pki.Leaf{&ec.ClientTLSInfo: c.server, &ec.PeerTLSInfo: c.peer} {
		info.CertFile, info.KeyFile, info.TrustedCAFile, info.ClientCertAuth = leaf.CertFile, leaf.KeyFile, leaf.CA.CertFile, true
	}
	return c, nil
}
