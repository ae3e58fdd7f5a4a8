package agent

import (
	"cmp"
	"errors"
	"net"
	"net/http"
	"os"

	"github.com/postern-project/postern/host/agent/internal/offlineapi"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/kubeapi"
	"github.com/postern-project/postern/host/join"
)

func (d identityDir) autonomy() string { return offlineapi.Dir(string(d)) }

// programAccess returns how the kubelet and kube-proxy reach the API: at address, or through the offline cache.
func (n *Node) programAccess(cfg *config.Config, address net.Addr) (map[offlineapi.Client]kubeapi.Access, error) {
	direct := map[offlineapi.Client]kubeapi.Access{
		offlineapi.Kubelet: n.access(join.ForKubeletClient, address), offlineapi.KubeProxy: n.access(join.ForKubeProxy, address),
	}
	if n.offline == nil {
		// It holds Secrets, and would be outdated if the key were set again.
		return direct, os.RemoveAll(n.dir.autonomy())
	}
	n.noteAdmitted()
	return n.offline.Start(offlineapi.Settings{
		Upstream:   direct,
		PublicKeys: map[offlineapi.Client][]byte{offlineapi.Kubelet: n.request.Keys[join.ForKubeletClient], offlineapi.KubeProxy: n.request.Keys[join.ForKubeProxy]},
		Cluster:    n.Cluster(), NodeIPs: n.request.Node.InternalIPs,
		ResolvConf: cmp.Or(cfg.ResolvConf, "/etc/resolv.conf"), Services: !cfg.DisableKubeProxy,
	})
}

// noteAdmitted names the membership by the certificate's subject, which stays until the Node is deleted.
func (n *Node) noteAdmitted() {
	if n.offline != nil {
		n.offline.Admitted(n.identity.Load().certificate.Leaf.Subject.String())
	}
}

// noteRefusal takes the answer of a server that has proved to be the cluster's.
func (n *Node) noteRefusal(err error) {
	var refusal *join.Refusal
	if n.offline != nil && errors.As(err, &refusal) && (refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden) {
		n.offline.Refused(err)
	}
}
