package datastore

import (
	"flag"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
)

func withArgs(cfg config.Config, args ...string) (*embed.Config, string, error) {
	cfg.EtcdArg = args
	ec, warnings, err := memberConfig(&cfg, "/data", nodeinfo.Description{Name: "one", InternalIPs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}})
	return ec, strings.Join(warnings, "\n"), err
}

// It goes by etcd's own list, so a flag that a later etcd adds and stores nowhere fails here.
func TestNoFlagOfEtcdIsDroppedInSilence(t *testing.T) {
	t.Cleanup(func() { etcdFlags(embed.NewConfig()) }) // which resets etcd's globals
	settings := func(ec *embed.Config) []any {
		gates := ec.ServerFeatureGate.String()
		ec.ServerFeatureGate = nil
		return []any{ec, gates, rafthttp.ConnReadTimeout, rafthttp.ConnWriteTimeout}
	}
	plain, _, err := withArgs(config.Config{}, "pre-vote=true")
	if err != nil {
		t.Fatal(err)
	}
	unchanged := settings(plain)
	etcdFlags(embed.NewConfig()).VisitAll(func(f *flag.Flag) {
		if slices.ContainsFunc(reservedFlags, func(prefix string) bool { return strings.HasPrefix(f.Name, prefix) }) {
			if _, _, err := withArgs(config.Config{}, f.Name+"=1"); err == nil || !strings.Contains(err.Error(), f.Name) {
				t.Errorf("%s is reserved, but gives %v", f.Name, err)
			}
			return
		}
		for _, value := range []string{"true", "false", "7", "3000", "77s", "https://192.0.2.1:1", "TLS1.3", "revision", "LeaseCheckpoint=true"} {
			ec, warnings, err := withArgs(config.Config{}, f.Name+"="+value)
			if err == nil && (strings.Contains(warnings, f.Name+" has no effect") || !reflect.DeepEqual(settings(ec), unchanged)) {
				return
			}
		}
		t.Errorf("%s changes nothing, and nothing says so", f.Name)
	})
}

func TestEtcdArgsKeepWhatPosternNeeds(t *testing.T) {
	var lone, joining, exposing config.Config
	joining.Server, exposing.EtcdExposeMetrics = "https://192.0.2.2:6443", true
	for _, c := range []struct {
		cfg        config.Config
		args, want string
	}{
		{lone, "listen-client-urls+=https://192.0.2.9:2379", "clients [127.0.0.1:2379 192.0.2.1:2379 192.0.2.9:2379]"},
		{lone, "listen-client-urls=https://127.0.0.1:2379", "warning etcd-arg listen-client-urls leaves out https://192.0.2.1:2379"},
		{joining, "listen-peer-urls=https://127.0.0.1:2380", "error etcd-arg listen-peer-urls leaves out https://192.0.2.1:2380"},
		{joining, "listen-client-urls=https://0.0.0.0:2379", "clients [0.0.0.0:2379]"},
		{joining, "listen-client-urls=https://192.0.2.1:1 advertise-client-urls=https://198.51.100.1:2", "clients [192.0.2.1:1]"},
		{exposing, "listen-metrics-urls=http://127.0.0.1:9", "metrics [127.0.0.1:9 192.0.2.1:2381]"},
		{lone, "peer-cert-allowed-hostname=192.0.2.2", "peers [192.0.2.2 192.0.2.1]"},
		{lone, "peer-cert-allowed-hostname=a peer-cert-allowed-cn=b", "not both"},
		{lone, "tls-max-version=TLS1.2 cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "name an ECDSA suite"},
		{lone, "log-level=debug", "warning etcd-arg log-level has no effect"},
	} {
		ec, warnings, err := withArgs(c.cfg, strings.Fields(c.args)...)
		got := fmt.Sprint("error ", err)
		if err == nil {
			var clients, metrics []string
			for _, u := range ec.ListenClientUrls {
				clients = append(clients, u.Host)
			}
			for _, u := range ec.ListenMetricsUrls {
				metrics = append(metrics, u.Host)
			}
			got = fmt.Sprintln("clients", clients, "metrics", metrics, "peers", ec.PeerTLSInfo.AllowedHostnames, "warning", warnings)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", c.args, got, c.want)
		}
	}
}
