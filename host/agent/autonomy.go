package agent

import (
	"cmp"
	"errors"
	"net"
	"net/http"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/agent/internal/autonomy"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/kubeconfig"
)

func (d identityDir) autonomy() string { return d.path("autonomy") }

// programAccess returns how the kubelet and kube-proxy reach the API: at address, or through the offline cache.
func (n *Node) programAccess(cfg *config.Config, address net.Addr) (map[apicache.Client]kubeconfig.Access, error) {
	direct := map[apicache.Client]kubeconfig.Access{
		apicache.Kubelet: n.access(join.ForKubeletClient, address), apicache.KubeProxy: n.access(join.ForKubeProxy, address),
	}
	if n.offline == nil {
		// It holds Secrets, and would be outdated if the key were set again.
		return direct, autonomy.Remove(n.dir.autonomy())
	}
	n.noteAdmitted()
	return n.offline.Start(autonomy.Settings{
		Upstream:   direct,
		PublicKeys: map[apicache.Client][]byte{apicache.Kubelet: n.request.Keys[join.ForKubeletClient], apicache.KubeProxy: n.request.Keys[join.ForKubeProxy]},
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

type checks struct {
	fx.Out
	Checks []health.Check `group:"health,flatten"`
}

func autonomyChecks(n *Node) checks {
	if n.offline == nil {
		return checks{}
	}
	return checks{Checks: []health.Check{{Name: "autonomy", Report: n.offline.Report}}}
}
