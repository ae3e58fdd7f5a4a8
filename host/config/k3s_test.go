package config

import (
	"regexp"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/datadir"
)

// k3sKeys are those of k3s's server and agent.
const k3sKeys = `
advertise-address advertise-port agent-token agent-token-file airgap-extra-registry alsologtostderr apiserver-bind-address
apiserver-port bind-address cluster-cidr cluster-dns cluster-domain cluster-init cluster-reset cluster-reset-restore-path
container-runtime-endpoint data-dir datastore-cafile datastore-certfile datastore-endpoint datastore-keyfile debug
default-local-storage-path default-runtime disable disable-agent disable-apiserver disable-apiserver-lb disable-cloud-controller
disable-controller-manager disable-default-registry-endpoint disable-etcd disable-helm-controller disable-kube-proxy
disable-network-policy disable-scheduler docker egress-selector-mode embedded-registry enable-pprof etcd-arg
etcd-disable-snapshots etcd-expose-metrics etcd-s3 etcd-s3-access-key etcd-s3-bucket etcd-s3-bucket-lookup-type
etcd-s3-config-secret etcd-s3-endpoint etcd-s3-endpoint-ca etcd-s3-folder etcd-s3-insecure etcd-s3-proxy etcd-s3-region
etcd-s3-retention etcd-s3-secret-key etcd-s3-session-token etcd-s3-skip-ssl-verify etcd-s3-timeout etcd-snapshot-compress
etcd-snapshot-dir etcd-snapshot-name etcd-snapshot-reconcile-interval etcd-snapshot-retention etcd-snapshot-schedule-cron
flannel-backend flannel-cni-conf flannel-conf flannel-external-ip flannel-iface flannel-ipv6-masq helm-controller-arg
helm-job-image https-listen-port image-credential-provider-bin-dir image-credential-provider-config image-service-endpoint
kine-tls kube-apiserver-arg kube-cloud-controller-arg kube-cloud-controller-manager-arg kube-controller-arg
kube-controller-manager-arg kube-proxy-arg kube-scheduler-arg kubelet-arg lb-server-port log node-external-dns node-external-ip
node-internal-dns node-ip node-label node-name node-taint nonroot-devices pause-image prefer-bundled-bin private-registry
protect-kernel-defaults resolv-conf rootless secrets-encryption secrets-encryption-provider selinux server service-cidr
service-node-port-range servicelb-namespace snapshotter supervisor-metrics supervisor-port system-default-registry tls-san
tls-san-security token token-file v vmodule vpn-auth vpn-auth-file with-node-id write-kubeconfig write-kubeconfig-group
write-kubeconfig-mode write-kubeconfig-name`

func TestNoKeyOfK3sIsUnknown(t *testing.T) {
	for name := range strings.FieldsSeq(k3sKeys) {
		if _, err := file(name + ":").load(t); err != nil {
			t.Error(err)
		}
	}
}

func TestANodeIDIsChosenOnceAndRenamesNoNode(t *testing.T) {
	start := func(dir string) *Config {
		t.Helper()
		cfg := host{role: RoleAgent, args: []string{"-d", dir, "-s", "192.0.2.10", "--node-name=shop", "--with-node-id"}}.mustLoad(t)
		if err := cfg.RecordFirstStart(); err != nil {
			t.Fatal(err)
		}
		write(t, datadir.Dir(dir).Path("agent", "cluster.json"), "{}")
		return cfg
	}
	dir, joined := t.TempDir(), t.TempDir()
	name := start(dir).NodeName
	if !regexp.MustCompile(`^shop-[0-9a-f]{8}$`).MatchString(name) || start(t.TempDir()).NodeName == name {
		t.Errorf("got %s", name)
	}
	equal(t, start(dir).NodeName, name)
	write(t, datadir.Dir(joined).Path("agent", "cluster.json"), "{}")
	if cfg := start(joined); cfg.NodeName != "shop" || len(cfg.Warnings) != 1 {
		t.Errorf("a node that had joined became %s, with the warnings %q", cfg.NodeName, cfg.Warnings)
	}
}

func TestFilesWrittenForK3sLoadWithoutAWarning(t *testing.T) {
	for _, text := range []string{
		"token: a-shared-word\ncluster-init: true\nembedded-registry: true\nwrite-kubeconfig-mode: 640\nnode-external-ip: 198.51.100.7\nnode-external-dns: [shop.example.org]\n",
		"secrets-encryption: true\nprotect-kernel-defaults: true\nsupervisor-metrics: true\netcd-s3: true\netcd-s3-config-secret: backups\n",
		"system-default-registry: mirror.example.org:5000\nprivate-registry: /etc/rancher/k3s/registries.yaml\ndisable-default-registry-endpoint: true\ndisable: [traefik, metrics-server]\n",
	} {
		if cfg := file(text).mustLoad(t); len(cfg.Warnings) > 0 {
			t.Errorf("%s gave %q", text, cfg.Warnings)
		}
	}
}
