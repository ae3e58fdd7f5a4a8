// Package offlineapi is what the agent knows of the cache behind node-autonomy. The cache
// itself decodes every kind of object, which the tunnel-only agent must not link.
package offlineapi

import (
	"context"
	"net/netip"
	"path/filepath"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/kubeapi"
	"github.com/postern-project/postern/host/join"
)

// A Client is a program with credentials of its own.
type Client string

// The programs whose reads are kept.
const (
	Kubelet   Client = "kubelet"
	KubeProxy Client = "kube-proxy"
)

// Dir returns where the cache lies in the agent's directory.
func Dir(agent string) string { return filepath.Join(agent, "autonomy") }

// Settings are what a node knows once it has joined.
type Settings struct {
	// Upstream is each program's way to the API server.
	Upstream map[Client]kubeapi.Access
	// PublicKeys, in PKIX form, tell the programs apart.
	PublicKeys map[Client][]byte
	Cluster    join.Cluster
	NodeIPs    []netip.Addr
	// ResolvConf names the servers that are asked for names outside the cluster.
	ResolvConf string
	// Services is false without kube-proxy, through which Services and DNS are steered.
	Services bool
}

// Cache is a node's API, with or without a link.
type Cache interface {
	// Admitted is told of each set of certificates, and Refused of a server's refusal.
	Admitted(membership string)
	Refused(cause error)
	// Start serves until Stop, and returns each program's way to the Cache.
	Start(Settings) (map[Client]kubeapi.Access, error)
	Stop()
	// AwaitOnline returns once requests go to a server, or ctx ends.
	AwaitOnline(ctx context.Context)
	Report(context.Context) []health.Item
}
