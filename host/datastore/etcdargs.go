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

	"go.etcd.io/etcd/pkg/v3/flags"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"
	"go.uber.org/zap"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/process"
)

// reservedFlags are the prefixes of etcd's flags that decide where the data
// lies, who the members are or who may connect, or that risk the data.
var reservedFlags = []string{
	"name", "data-dir", "wal-dir", "initial-cluster", "force-new-cluster", "discovery", "unsafe-no-fsync", "config-file",
	"cert-file", "key-file", "trusted-ca-file", "client-cert-auth", "client-cert-file", "client-key-file", "auto-tls",
	"peer-cert-file", "peer-key-file", "peer-trusted-ca-file", "peer-client-", "peer-auto-tls",
}

const ownLog = "etcd writes to Postern's log, so use debug and log-format"

// ignoredFlags are etcd's flags that have no effect inside Postern, with the reason.
var ignoredFlags = map[string]string{
	"logger": ownLog, "log-outputs": ownLog, "log-level": ownLog, "log-format": ownLog, "enable-log-rotation": ownLog, "log-rotation-config-json": ownLog,
	"self-signed-cert-validity": "Postern issues etcd's certificates",
}

// CheckArgs returns what a start would say of etcd-arg. It starts and writes nothing.
func CheckArgs(cfg *config.Config) (warnings []string, err error) {
	if len(cfg.EtcdArg) > 0 && len(cfg.DatastoreEndpoint) > 0 {
		return []string{"etcd-arg has no effect with datastore-endpoint"}, nil
	}
	if len(cfg.EtcdArg) == 0 {
		return nil, nil
	}
	// The file may be another host's, so a fault in finding the address is not one of etcd-arg.
	node, _ := nodeinfo.Describe(cfg)
	_, warnings, err = memberConfig(cfg, datadir.Dir(cfg.DataDir), node)
	return warnings, err
}

// etcdFlags must be called before any value is set in ec, since it writes etcd's defaults there.
func etcdFlags(ec *embed.Config) *flag.FlagSet {
	set := flag.NewFlagSet("etcd", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	ec.AddFlags(set)
	return set
}

func urlFlags(ec *embed.Config) map[string]*[]url.URL {
	return map[string]*[]url.URL{
		"listen-client-urls": &ec.ListenClientUrls, "advertise-client-urls": &ec.AdvertiseClientUrls,
		"listen-peer-urls": &ec.ListenPeerUrls, "initial-advertise-peer-urls": &ec.AdvertisePeerUrls,
		"listen-client-http-urls": &ec.ListenClientHttpUrls, "listen-metrics-urls": &ec.ListenMetricsUrls,
	}
}

// applyArgs lays etcd-arg over Postern's settings in ec.
func applyArgs(ec *embed.Config, set *flag.FlagSet, cfg *config.Config) (warnings []string, err error) {
	// Our lists are given too, so that name+=URL adds to them.
	before, ours := *ec, map[string]string{}
	for name, list := range urlFlags(ec) {
		var texts []string
		for _, u := range *list {
			texts = append(texts, u.String())
		}
		ours[name] = strings.Join(texts, ",")
	}
	for _, arg := range process.Args(ours, cfg.EtcdArg) {
		name, value, _ := strings.Cut(strings.TrimPrefix(arg, "--"), "=")
		switch {
		case slices.ContainsFunc(reservedFlags, func(prefix string) bool { return strings.HasPrefix(name, prefix) }):
			return nil, fmt.Errorf("etcd-arg %.80q: Postern manages this setting, to keep the data safe; remove it", name)
		case set.Lookup(name) == nil:
			return nil, fmt.Errorf("etcd-arg %.80q: etcd 3.7 has no such flag; see its list of configuration options", name)
		case ignoredFlags[name] != "":
			warnings = append(warnings, fmt.Sprintf("etcd-arg %s has no effect: %s", name, ignoredFlags[name]))
			continue
		}
		if err = set.Set(name, value); err == nil {
			err = storeFlag(ec, set, name)
		}
		if err != nil {
			return nil, fmt.Errorf("etcd-arg %s=%.80q: %w", name, value, err)
		}
	}
	if peer := &ec.PeerTLSInfo; len(peer.AllowedHostnames) > 0 {
		peer.AllowedHostnames = append(peer.AllowedHostnames, ec.AdvertisePeerUrls[0].Hostname())
	}
	if exposed := before.ListenMetricsUrls[len(before.ListenMetricsUrls)-1]; cfg.EtcdExposeMetrics && !listensAt(ec.ListenMetricsUrls, exposed) {
		ec.ListenMetricsUrls = append(ec.ListenMetricsUrls, exposed)
	}
	// An address that the user advertises may be a NAT's, but Postern's own must be listened at.
	for _, port := range []struct {
		listenFlag, advertiseFlag  string
		listened, advertised, ours []url.URL
	}{
		{"listen-client-urls", "advertise-client-urls", ec.ListenClientUrls, ec.AdvertiseClientUrls, before.AdvertiseClientUrls},
		{"listen-peer-urls", "initial-advertise-peer-urls", ec.ListenPeerUrls, ec.AdvertisePeerUrls, before.AdvertisePeerUrls},
	} {
		if slices.Equal(port.advertised, port.ours) && !listensAt(port.listened, port.ours[0]) {
			problem := fmt.Sprintf("etcd-arg %s leaves out %s, where other servers look for this one; add that, or set %s", port.listenFlag, &port.ours[0], port.advertiseFlag)
			if cfg.Server != "" {
				return nil, errors.New(problem)
			}
			warnings = append(warnings, problem)
		}
	}
	return warnings, checkCombination(ec)
}

// storeFlag does for one flag what etcd's own main does after parsing: AddFlags stores these nowhere.
func storeFlag(ec *embed.Config, set *flag.FlagSet, name string) error {
	if list := urlFlags(ec)[name]; list != nil {
		*list = flags.UniqueURLsFromFlag(set, name)
		return checkURLs(name, *list)
	}
	// A list of who may connect gets Postern's own certificate added.
	allowing := func(own ...string) []string {
		if set.Lookup(name).Value.String() == "" {
			return nil
		}
		return append(flags.StringsFromFlag(set, name), own...)
	}
	switch name {
	case "peer-cert-allowed-cn":
		ec.PeerTLSInfo.AllowedCNs = allowing(peerCommonName)
	case "peer-cert-allowed-hostname":
		ec.PeerTLSInfo.AllowedHostnames = allowing() // the advertised address may not be known yet
	case "client-cert-allowed-hostname":
		ec.ClientTLSInfo.AllowedHostnames = allowing(clientHostname)
	case "cipher-suites":
		ec.CipherSuites = flags.StringsFromFlag(set, name)
	case "cors":
		ec.CORS = flags.UniqueURLsMapFromFlag(set, name)
	case "host-whitelist":
		ec.HostWhitelist = flags.UniqueStringsMapFromFlag(set, name)
	case "max-concurrent-streams":
		ec.MaxConcurrentStreams = flags.Uint32FromFlag(set, name)
	case "max-learners":
		if ec.MaxLearners < 1 {
			return errors.New("servers join as learners, so allow at least one")
		}
	case "raft-read-timeout", "raft-write-timeout":
		rafthttp.ConnReadTimeout = max(rafthttp.ConnReadTimeout, rafthttp.DefaultConnReadTimeout)
		rafthttp.ConnWriteTimeout = max(rafthttp.ConnWriteTimeout, rafthttp.DefaultConnWriteTimeout)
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

func listensAt(listened []url.URL, at url.URL) bool {
	return slices.ContainsFunc(listened, func(u url.URL) bool {
		ip, _ := netip.ParseAddr(u.Hostname())
		return u.Host == at.Host || ip.IsUnspecified() && u.Port() == at.Port()
	})
}

// checkCombination refuses before a join what etcd would refuse after it, or would never get ready with.
func checkCombination(ec *embed.Config) error {
	switch {
	case len(ec.PeerTLSInfo.AllowedCNs) > 0 && len(ec.PeerTLSInfo.AllowedHostnames) > 0:
		return errors.New("etcd-arg: etcd takes peer-cert-allowed-cn or peer-cert-allowed-hostname, not both")
	case ec.TlsMaxVersion == "TLS1.2" && len(ec.CipherSuites) > 0 && !strings.Contains(strings.Join(ec.CipherSuites, ","), "_ECDSA_"):
		return errors.New("etcd-arg cipher-suites: with tls-max-version=TLS1.2, name an ECDSA suite, since etcd's certificates have such keys")
	}
	trial := *ec
	trial.InitialCluster = ec.InitialClusterFromName(ec.Name)
	trial.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	if err := trial.Validate(); err != nil {
		return fmt.Errorf("etcd-arg: %w", err)
	}
	return nil
}
