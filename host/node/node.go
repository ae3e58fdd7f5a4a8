//go:build linux

// Package node makes a machine run pods: it supervises containerd, the kubelet
// and kube-proxy, and keeps the pod network.
//
// Stopping it stops those programs and nothing else. Pods, links and rules stay,
// so that a restart or an upgrade disturbs no workload; KillAll removes them.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/images"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/firewall"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/podnet"
	"github.com/postern-project/postern/host/process"
)

const retryEvery = 2 * time.Second

// Module runs the node. It works in the background, so that a kubelet that
// will not start takes down neither the tunnel nor a server's control plane.
var Module = fx.Module("node",
	podnet.Module,
	images.Module,
	fx.Provide(Preflight, New, func(n *Node) health.Out {
		return health.Out{Check: health.Check{Name: "node", Report: n.report}}
	}, func(n *Node) health.Out {
		return health.Out{Check: health.Check{Name: "firewall", Report: n.reportFirewall}}
	}),
	fx.Invoke(func(lc fx.Lifecycle, n *Node) {
		startup.Add(lc, startup.Step{Name: "node programs", Needs: startup.TunnelsHeld}).Append(background.Hook(n.Run))
	}),
)

// Params are a Node's dependencies.
type Params struct {
	fx.In

	Machine    *Machine
	Config     *config.Config
	Self       nodeinfo.Description
	Dir        datadir.Dir
	Agent      *agent.Node
	Supervisor *process.Supervisor
	Log        *slog.Logger
	PodNetwork *podnet.Host
	// Images may be nil, and then private-registry and embedded-registry have no effect.
	Images *images.Service
}

// A Node is this machine's role as a Kubernetes node.
type Node struct {
	cfg        *config.Config
	self       nodeinfo.Description
	machine    *Machine
	layout     layout
	agent      *agent.Node
	supervisor *process.Supervisor
	podNetwork *podnet.Host
	images     *images.Service
	runtime    *runtime
	log        *slog.Logger
	// rejoined gets a value when the agent has new certificates.
	rejoined chan struct{}
	state    state
	firewall atomic.Pointer[firewall.Watcher] // nil until the cluster's settings are known

	// Run alone uses the rest.
	cluster     join.Cluster
	children    []*process.Child
	snapshotter string // empty unless containerd is ours
}

// New starts nothing.
func New(p Params) (*Node, error) {
	n := &Node{
		cfg: p.Config, self: p.Self, machine: p.Machine, layout: newLayout(p.Dir),
		agent: p.Agent, supervisor: p.Supervisor, podNetwork: p.PodNetwork, images: p.Images, log: p.Log, rejoined: make(chan struct{}, 1),
	}
	n.state.set(partStart, errors.New("waiting to join a server"))
	n.agent.OnRenew(func() { background.Wake(n.rejoined) })
	var err error
	n.runtime, err = dialRuntime(cmp.Or(n.machine.runtimeSocket, n.layout.containerdSocket()))
	return n, err
}

// Run brings the node up, and returns once ctx has ended and its programs have stopped.
func (n *Node) Run(ctx context.Context) {
	defer n.runtime.close()
	for n.agent.Wait(ctx) == nil && ctx.Err() == nil {
		n.cluster = n.agent.Cluster()
		n.serve(ctx)
	}
}

// serve runs the node until ctx ends or the cluster's settings are no longer n.cluster.
func (n *Node) serve(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var work sync.WaitGroup
	defer func() {
		cancel()
		work.Wait()
		for _, child := range slices.Backward(n.children) {
			_ = child.Stop(context.WithoutCancel(ctx))
		}
		n.children = nil
	}()
	if !n.step(ctx, "prepare the machine", n.prepare) {
		return
	}
	watcher := firewall.NewWatcher(firewallNeeds(n.self, n.cluster), n.log)
	n.firewall.Store(watcher)
	work.Go(func() { watcher.Run(ctx) })
	if network := n.network(); network.Backend != podnet.None {
		work.Go(func() { network.Run(ctx) })
	}
	if n.machine.runtimeSocket == "" && !n.runContainerd(ctx, &work) {
		return
	}
	if !n.step(ctx, "reach the container runtime", n.runtime.await) {
		return
	}
	// Before the kubelet, or its first pods would fail to pull these and back off.
	n.importImages(ctx, &work)
	resolvConf := n.cfg.ResolvConf
	if resolvConf == "" && !n.step(ctx, "find name servers for pods", func(ctx context.Context) (err error) {
		resolvConf, err = n.findResolver(ctx, &work)
		return err
	}) {
		return
	}
	var kubelet *process.Child
	if !n.step(ctx, "start the kubelet", func(ctx context.Context) (err error) {
		kubelet, err = n.startKubelet(ctx, resolvConf)
		return err
	}) {
		return
	}
	if !n.cfg.DisableKubeProxy && !n.step(ctx, "start kube-proxy", n.startKubeProxy) {
		return
	}
	n.state.set(partStart, nil)
	n.followMembership(ctx, kubelet)
}

// step repeats try until it succeeds, and reports false if ctx ends first.
func (n *Node) step(ctx context.Context, what string, try func(context.Context) error) bool {
	n.state.set(partStart, errors.New("about to "+what))
	return ctx.Err() == nil && retry.Do(ctx, retry.Policy{Pause: retryEvery, Log: n.log, Warning: "Cannot " + what + "; trying again"}, func() error {
		err := try(ctx)
		if err != nil {
			n.state.set(partStart, fmt.Errorf("cannot %s: %w", what, err))
		}
		return err
	}) == nil
}

func (n *Node) start(spec process.Spec) (*process.Child, error) {
	spec.Optional = n.optional()
	child, err := n.supervisor.Start(spec)
	if err == nil {
		n.children = append(n.children, child)
	}
	return child, err
}

func (n *Node) prepare(context.Context) error {
	err := n.layout.register(runRecord{
		RuntimeSocket: n.machine.runtimeSocket,
		KubeletRoot:   cmp.Or(cmdline.Parse(n.cfg.KubeletArg).Value("root-dir"), kubeletRoot),
		KubeProxy:     n.machine.kubeProxy,
	})
	if err != nil {
		return err
	}
	if !n.ownsNetwork() {
		// Left from another backend, it would outrank the operator's CNI.
		_ = os.Remove(filepath.Join(systemCNIDir, cniFileName))
	}
	for _, cidr := range n.cluster.ClusterCIDR {
		if err := podnet.Forward(cidr.Addr().Is6()); err != nil {
			n.log.Warn("Pods may not reach Services or other nodes; is the br_netfilter module installed?", "error", err)
		}
	}
	if c := n.cfg; !hasCredentialProviders(c) && (c.IsSet("image-credential-provider-bin-dir") || c.IsSet("image-credential-provider-config")) {
		n.log.Warn("No image credential provider is used, since one of these paths does not exist", "bin_dir", c.ImageCredentialProviderBinDir, "config", c.ImageCredentialProviderConfig)
	}
	n.checkFamilies()
	return nil
}

// checkFamilies cannot be part of the preflight check: an agent learns the cluster's networks only by joining.
func (n *Node) checkFamilies() {
	primary := n.cluster.ClusterCIDR[0].Addr().Is4()
	if i := slices.IndexFunc(n.self.InternalIPs, func(ip netip.Addr) bool { return ip.Is4() == primary }); i != 0 {
		n.log.Warn("This node's first address is not of the same family as the first cluster-cidr, which Services need; set node-ip to match",
			"node_ip", nodeinfo.JoinIPs(n.self.InternalIPs), "cluster_cidr", n.cluster.ClusterCIDR)
	}
}

func (n *Node) ownsNetwork() bool {
	return podnet.Backend(n.cluster.FlannelBackend) != podnet.None
}

// cniConfDir is private where it can be, so that another tool's leftovers cannot take over.
func (n *Node) cniConfDir() string {
	if n.ownsNetwork() && n.machine.runtimeSocket == "" {
		return filepath.Join(n.layout.run, "cni")
	}
	return systemCNIDir
}

func (n *Node) network() *podnet.Network {
	if n.ownsNetwork() {
		n.state.set(partNetwork, errors.New("waiting for a server's list of nodes"))
	}
	return &podnet.Network{
		Node: n.self.Name, Backend: podnet.Backend(n.cluster.FlannelBackend), ClusterCIDR: n.cluster.ClusterCIDR,
		CNIFile: filepath.Join(n.cniConfDir(), cniFileName), LeaseDir: n.layout.leases(),
		ServiceCIDR: n.cluster.ServiceCIDR, CNIBinDir: n.machine.cniBinDir, Host: n.podNetwork,
		Follower: &peers.Follower{Get: n.agent.Get}, Log: n.log,
		Report: func(err error) { n.state.set(partNetwork, err) },
	}
}

// importImages returns after one pass. It repeats a pass that failed in the
// background, since a disk may be freed, or an archive still being copied.
func (n *Node) importImages(ctx context.Context, work *sync.WaitGroup) {
	n.state.set(partStart, errors.New("importing images"))
	im := importer{
		dir: n.layout.data.Images(), socket: n.runtime.socket, snapshotter: n.snapshotter, registry: n.cluster.SystemDefaultRegistry,
		record: n.layout.data.Path("agent", "imported-images.json"), log: n.log,
	}
	tried := make(chan struct{})
	firstPassDone := sync.OnceFunc(func() { close(tried) })
	policy := retry.Policy{Pause: 5 * time.Second, MaxPause: time.Hour, Log: n.log, Warning: "Some images were not imported"}
	work.Go(func() {
		_ = retry.Do(ctx, policy, func() error {
			defer firstPassDone()
			err := im.run(ctx)
			n.state.set(partImages, err)
			return err
		})
	})
	<-tried
}

func (n *Node) startKubelet(ctx context.Context, resolvConf string) (child *process.Child, err error) {
	systemd := n.ownSystemdCgroup()
	if n.machine.runtimeSocket != "" {
		if systemd, err = n.runtime.usesSystemd(ctx); err != nil {
			return nil, err
		}
	}
	if err := n.writeKubeletConfig(systemd, resolvConf); err != nil {
		return nil, err
	}
	flags, err := kubeletFlags(n.cfg, n.self, n.agent.Files(), n.layout)
	if err != nil {
		return nil, fmt.Errorf("kubelet-arg %w", err)
	}
	return n.start(process.Spec{Name: "kubelet", Path: n.machine.kubelet, Args: flags.Args(), Env: process.NoProxy(n.proxyExceptions()...)})
}

func (n *Node) startKubeProxy(context.Context) error {
	flags, err := kubeProxyFlags(n.cfg, n.self, n.cluster, n.agent.Files(), n.layout)
	if err != nil {
		return fmt.Errorf("kube-proxy-arg %w", err)
	}
	_, err = n.start(process.Spec{Name: "kube-proxy", Path: n.machine.kubeProxy, Args: flags.Args(), Env: process.NoProxy(n.proxyExceptions()...)})
	return err
}
