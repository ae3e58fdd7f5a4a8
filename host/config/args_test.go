package config

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/datadir"
)

var argFiles = map[string]string{
	"no-node.yaml":  "authorizers: [{type: RBAC, name: rbac}]",
	"stock.yaml":    "authorizers: [{type: Node, name: node}, {type: Webhook, webhook: {timeout: 3s}}, {type: RBAC, name: rbac}]",
	"ours.yaml":     "egressSelections: [{name: cluster, connection: {transport: {uds: {udsName: /run/e.sock}}}}]",
	"port.yaml":     "port: 10350",
	"runtime.yaml":  "containerRuntimeEndpoint: unix:///run/crio.sock",
	"d/10-tls.conf": "tlsCertFile: /etc/own.crt",
}

func TestFlagsThatWouldUndoPosternsAreNamed(t *testing.T) {
	const api, manager, kubelet = "--kube-apiserver-arg=", "--kube-controller-manager-arg=", "--kubelet-arg="
	for args, want := range map[string]string{
		api + "disable-admission-plugins=A,NodeRestriction":                       "error disable-admission-plugins",
		api + "--etcd_servers+=https://192.0.2.9:2379":                            "error etcd-servers",
		api + "endpoint-reconciler-type=lease":                                    "error endpoint-reconciler-type",
		api + "secure-port=6443":                                                  "error https-listen-port",
		api + "secure-port=7000":                                                  "",
		api + "secure-port=7000 --supervisor-port=9345":                           "error https-listen-port",
		api + "bind-address=192.0.2.5":                                            "error bind-address",
		api + "bind-address=0.0.0.0":                                              "",
		api + "service-cluster-ip-range=10.96.0.0/12":                             "error service-cidr",
		api + "service-cluster-ip-range=10.43.0.0/16":                             "",
		api + "authorization-config=no-node.yaml":                                 "error type Node",
		api + "authorization-config=stock.yaml":                                   "warning no node can be revoked",
		api + "authorization-mode=AlwaysAllow":                                    "warning AlwaysAllow",
		api + "kubelet-certificate-authority=":                                    "warning kubelet-certificate-authority",
		api + "egress-selector-config-file=ours.yaml":                             "error egress-selector-config-file",
		api + "egress-selector-config-file=ours.yaml --egress-socket=/run/e.sock": "",
		api + "egress-selector-config-file=x --egress-selector-mode=disabled":     "warning no policy",
		manager + "allocate-node-cidrs=false":                                     "error allocate-node-cidrs",
		manager + "allocate-node-cidrs=false --flannel-backend=none":              "",
		manager + "controllers=*,-node-ipam-controller":                           "error controllers",
		manager + "controllers=*,-ttl":                                            "",
		manager + "use-service-account-credentials=false":                         "error use-service-account-credentials",
		manager + "node-cidr-mask-size=15":                                        "error /15 that each node gets",
		kubelet + "cloud-provider=":                                               "error cloud-provider",
		kubelet + "cloud-provider=external":                                       "",
		kubelet + "config=port.yaml":                                              `error add port="10350"`,
		kubelet + "config=port.yaml " + kubelet + "port=10350":                    "",
		kubelet + "config=runtime.yaml":                                           "error container-runtime-endpoint",
		kubelet + "config-dir=d":                                                  "warning tls-cert-file",
		kubelet + "hostname-override=other --disable-agent":                       "",
		"--kube-controller-arg=allocate-node-cidrs=false":                         "error --kube-controller-arg: allocate-node-cidrs",
		"--service-node-port-range=9-1":                                           "error not a range of ports",
		"--snapshotter=stargz":                                                    "warning only overlayfs and native",
		"--selinux --container-runtime-endpoint=/run/crio.sock":                   "error --selinux: cannot configure",
		"--kube-proxy-arg=hostname-override=other":                                "error node-name",
		"--cluster-cidr=10.42.0.0/25":                                             "error --cluster-cidr: 10.42.0.0/25 is smaller than the /24",
		"--cluster-cidr=10.42.0.0/25 " + manager + "node-cidr-mask-size=27":       "",
		"--cluster-cidr=10.42.0.0/24":                                             "",
		"--cluster-cidr=10.42.0.0/16,fd00:42::/80":                                "error smaller than the /64",
		"--cluster-cidr=fd00:42::/40":                                             "error use a /48",
	} {
		cfg, err := host{files: argFiles, args: append(strings.Fields(args), "--node-ip=192.0.2.5")}.load(t)
		got := ""
		if err != nil {
			got = "error " + err.Error()
		} else if len(cfg.Warnings) > 0 {
			got = fmt.Sprint("warning ", cfg.Warnings)
		}
		kind, part, _ := strings.Cut(want, " ")
		if (want == "") != (got == "") || !strings.HasPrefix(got, kind) || !strings.Contains(got, part) {
			t.Errorf("%s: got %q, want %q", args, got, want)
		}
	}
}

func TestDefaultNetworksFollowTheFirstStartsAddress(t *testing.T) {
	const v4, v6 = "[10.42.0.0/16] [10.43.0.0/16] [10.43.0.10]", "[fd00:42::/56] [fd00:43::/112] [fd00:43::a]"
	start := func(dir string, args ...string) string {
		t.Helper()
		cfg := host{args: append(args, "-d", dir)}.mustLoad(t)
		if err := cfg.RecordFirstStart(); err != nil {
			t.Fatal(err)
		}
		if err := os.MkdirAll(datadir.Dir(dir).TLS(), 0o700); err != nil {
			t.Fatal(err)
		}
		return fmt.Sprint(cfg.ClusterCIDR, cfg.ServiceCIDR, cfg.ClusterDNS)
	}
	six, four := t.TempDir(), t.TempDir()
	equal(t, start(six, "--node-ip=2001:db8::5"), v6)
	equal(t, start(six, "--node-ip=192.0.2.5"), v6)
	// This leaves no record, and so stands for the data directory of an earlier release too.
	equal(t, start(four, "--node-ip=192.0.2.5,2001:db8::5"), v4)
	equal(t, start(four, "--node-ip=2001:db8::5"), v4)
	equal(t, start(t.TempDir(), "--node-ip=192.0.2.5", "--service-cidr=fd00:43::/112"), v6)
	equal(t, start(t.TempDir(), "--node-ip=2001:db8::5", "--cluster-cidr=10.42.0.0/16"), v4)
}
