// Package authorizer limits what an agent dials, whatever a server asks. It offers the check
// in internal/dialcheck to programs that have client-go's clientset, which the agent does without.
package authorizer

import (
	"context"
	"log/slog"
	"net"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/dialcheck"
	"github.com/postern-project/postern/host/internal/kubeapi"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/tunnel"
)

// Options configure an Authorizer.
type Options struct {
	Node  nodeinfo.Description
	Allow []config.AllowRule
	// Kubelet is where the kubelet is taken to listen until its Node says. The address may be invalid.
	Kubelet netip.AddrPort
	// InPod is set if this process may not share its node's network.
	InPod bool
	// Memory names a cache file that carries the node's addresses over a restart while the API server is down. It may be empty.
	Memory string
	Log    *slog.Logger
}

// Authorizer checks each destination against this node's own Node and pods, and dials it.
type Authorizer struct {
	Options

	check *dialcheck.Authorizer
}

// New returns an Authorizer that admits only the kubelet and Allow until it learns more.
func New(options Options) *Authorizer {
	return &Authorizer{options, dialcheck.New(dialcheck.Options(options))}
}

// Informed is closed once the node's pods are known, from the API server or from Memory.
func (a *Authorizer) Informed() <-chan struct{} { return a.check.Informed() }

// Run follows this node's Node and pods until ctx ends.
func (a *Authorizer) Run(ctx context.Context, client kubernetes.Interface) error {
	return a.check.Run(ctx, kubeapi.Core{Nodes: client.CoreV1().Nodes(), Pods: client.CoreV1().Pods(""), Client: client})
}

// Apply takes the mode and the cluster CIDRs from a server.
func (a *Authorizer) Apply(settings tunnel.Settings) { a.check.Apply(settings) }

// Dial connects to target, or fails with tunnel.ErrRefused.
func (a *Authorizer) Dial(ctx context.Context, target tunnel.Target) (net.Conn, error) {
	return a.check.Dial(ctx, target)
}

// Name implements controllers.Controller.
func (*Authorizer) Name() string { return "tunnel-authorizer" }

// Register implements controllers.Controller, for a Runner that watches this node alone.
func (a *Authorizer) Register(r *controllers.Registry) error {
	if err := r.Nodes(controllers.Handler[*corev1.Node]{Set: a.check.SetNode}); err != nil {
		return err
	}
	pods := controllers.Where(r.Client().CoreV1().Pods(""), "spec.nodeName", a.Node.Name)
	return controllers.Watch(r, pods, dialcheck.TrimPod, controllers.Handler[*dialcheck.Pod]{Set: a.check.SetPod, Delete: a.check.DeletePod})
}
