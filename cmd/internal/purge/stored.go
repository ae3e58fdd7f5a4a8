//go:build linux

package purge

// A Kind is a sort of thing that Postern stores, in words for the one who is asked.
type Kind string

// The kinds.
const (
	ClusterData Kind = "this server's copy of the cluster's data (etcd)"
	Pods        Kind = "the pods' logs and temporary volumes"
	Images      Kind = "container images and containers"
	Credentials Kind = "keys, certificates and tokens"
	State       Kind = "generated files, caches and logs"
)

// stored lists, as patterns in the data directory, all that a purge removes there. Whatever is not
// listed stays, since operators keep files of their own there too. Where a directory is likely to
// be another disk or a link to one, its contents are listed in its place.
var stored = []struct {
	kind     Kind
	patterns string
}{
	{ClusterData, `server/db/etcd/member server/db/etcd/postern.json server/db/etcd-old-* server/db/reset server/db/reset-done server/initialized`},
	{Images, `agent/containerd/io.containerd.* agent/containerd/tmpmounts agent/containerd/overlay-trial`},
	{Credentials, `
		server/tls server/tls-old-* server/token server/agent-token server/former-tokens server/handover.key
		server/identity.json server/identity.next server/encryption-config.yaml server/revocation.kubeconfig kubeconfig.yaml
		agent/agent.crt agent/agent.key agent/kubelet-client.* agent/kubelet-serving.* agent/kubelet.kubeconfig
		agent/kube-proxy.crt agent/kube-proxy.key agent/kube-proxy.kubeconfig agent/client-ca.crt agent/server-ca.crt
		agent/node-password agent/wireguard.key agent/autonomy`},
	{State, `
		server/admin.sock server/egress.sock server/egress-cp.sock server/egress-selector.yaml server/authorization.json server/merged
		server/policy-cache server/policy-sources server/id server/signing-keys.json
		agent/admin.sock agent/images.sock agent/cluster.json agent/peers.json agent/pods.json agent/imported-images.json agent/etc/resolv.conf
		agent/etc/containerd.toml agent/etc/kubelet.json agent/etc/kubelet.d/kubelet-arg.conf agent/etc/kubelet-client-ca.crt agent/etc/kube-proxy.json
		logs/postern*.log logs/kube*.log logs/containerd*.log logs/last-start.json first-start.json lock format`},
}

// openSnapshots are the Credentials that a snapshot may need, as patterns.
const openSnapshots = `server/token server/former-tokens server/tls-old-*/token`
