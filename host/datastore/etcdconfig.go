package datastore

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/pkg/v3/flags"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/process"
)

const (
	clientPort  = 2379
	peerPort    = 2380
	metricsPort = 2381

	watchProgressEvery = 5 * time.Second
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// reservedFlags are the prefixes of etcd's flags that decide where the data
// lies, who the members are or who may connect, or that risk the data.
var reservedFlags = []string{
	"name", "data-dir", "wal-dir", "initial-cluster", "force-new-cluster", "discovery", "unsafe-no-fsync",
	"cert-file", "key-file", "trusted-ca-file", "client-cert-auth", "client-cert-file", "client-key-file", "auto-tls",
	"peer-cert-file", "peer-key-file", "peer-trusted-ca-file", "peer-client-", "peer-auto-tls",
}

func urlsAt(scheme string, port uint16, ips ...netip.Addr) (urls []url.URL) {
	for _, ip := range slices.Compact(ips) {
		urls = append(urls, url.URL{Scheme: scheme, Host: netip.AddrPortFrom(ip, port).String()})
	}
	return urls
}

// memberConfig returns the configuration of this server's member, less its certificates and its cluster.
func memberConfig(cfg *config.Config, dir datadir.Dir, node nodeinfo.Description) (*embed.Config, error) {
	ip := loopback
	if len(node.InternalIPs) > 0 {
		ip = node.InternalIPs[0]
	}
	ec := embed.NewConfig()
	set := flag.NewFlagSet("etcd", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	if len(cfg.EtcdArg) > 0 {
		ec.AddFlags(set) // before our values, which it would overwrite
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
	if err := applyArgs(ec, set, cfg.EtcdArg); err != nil {
		return nil, err
	}
	ec.InitialCluster = ec.InitialClusterFromName(ec.Name)
	return ec, nil
}

func applyArgs(ec *embed.Config, set *flag.FlagSet, args []string) error {
	urls := map[string]*[]url.URL{
		"listen-client-urls": &ec.ListenClientUrls, "advertise-client-urls": &ec.AdvertiseClientUrls,
		"listen-peer-urls": &ec.ListenPeerUrls, "initial-advertise-peer-urls": &ec.AdvertisePeerUrls,
		"listen-client-http-urls": &ec.ListenClientHttpUrls, "listen-metrics-urls": &ec.ListenMetricsUrls,
	}
	for _, arg := range process.Args(nil, args) {
		name, value, _ := strings.Cut(strings.TrimPrefix(arg, "--"), "=")
		if slices.ContainsFunc(reservedFlags, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			return fmt.Errorf("etcd-arg %.80q: Postern manages this setting, to keep the data safe; remove it", name)
		}
		if set.Lookup(name) == nil {
			return fmt.Errorf("etcd-arg %.80q: etcd 3.7 has no such flag; see its list of configuration options", name)
		}
		err := set.Set(name, value)
		if list := urls[name]; list != nil && err == nil {
			*list = flags.UniqueURLsFromFlag(set, name)
			err = checkURLs(name, *list)
		}
		if err != nil {
			return fmt.Errorf("etcd-arg %s=%.80q: %w", name, value, err)
		}
		if name == "cipher-suites" {
			ec.CipherSuites = flags.StringsFromFlag(set, name)
		}
	}
	return nil
}

func checkURLs(name string, urls []url.URL) error {
	switch {
	case name == "listen-metrics-urls":
		return nil
	case len(urls) == 0 && name != "listen-client-http-urls":
		return errors.New("give at least one URL")
	case len(urls) > 1 && name == "initial-advertise-peer-urls":
		return errors.New("give one URL")
	case slices.ContainsFunc(urls, func(u url.URL) bool { return u.Scheme != "https" }):
		return errors.New("use https, or anyone could read and change the cluster's data")
	}
	return nil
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

// secure issues the member's certificates and has etcd demand one of everybody else.
func secure(ec *embed.Config, keeper *pki.Keeper, cas *pki.Authorities) (c certificates, err error) {
	hosts := []string{"localhost", loopback.String(), "::1"}
	for _, u := range slices.Concat(ec.ListenClientUrls, ec.AdvertiseClientUrls, ec.AdvertisePeerUrls) {
		hosts = append(hosts, u.Hostname())
	}
	if c.server, err = keeper.Ensure("etcd/server-client", cas.EtcdServer, pki.Spec{CommonName: "etcd-server", Hosts: hosts, Server: true, Client: true}); err != nil {
		return c, err
	}
	if c.peer, err = keeper.Ensure("etcd/peer-server-client", cas.EtcdPeer, pki.Spec{CommonName: "etcd-peer", Hosts: hosts, Server: true, Client: true}); err != nil {
		return c, err
	}
	if c.client, err = keeper.Ensure("etcd/client", cas.EtcdServer, pki.Spec{CommonName: "etcd-client", Client: true}); err != nil {
		return c, err
	}
	for info, leaf := range map[*transport.TLSInfo]*pki.Leaf{&ec.ClientTLSInfo: c.server, &ec.PeerTLSInfo: c.peer} {
		info.CertFile, info.KeyFile, info.TrustedCAFile, info.ClientCertAuth = leaf.CertFile, leaf.KeyFile, leaf.CA.CertFile, true
	}
	// A host with several addresses may dial from any of them. The peer CA signs nothing but members.
	ec.PeerTLSInfo.SkipClientSANVerify = true
	return c, nil
}
