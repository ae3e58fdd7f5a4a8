package agent

import (
	"context"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/dialcheck"
	"github.com/postern-project/postern/host/internal/serverlist"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/tunnel"
)

const defaultKubeletPort = 10250

// Link is a node's tunnels, and the rules for what they may dial.
type Link struct {
	resumeTimeout *time.Duration
	node          *Node
	authorizer    *dialcheck.Authorizer
	client        *tunnel.Client // nil before Prepare
	told          chan struct{}  // closed at the first settings
	up            chan struct{}
	localAPI      netip.AddrPort
	services      *sync.Map // of Service, by name
}

// NewLink returns a Link that connects once it is run.
func NewLink(cfg *config.Config, node *Node) *Link {
	options := dialcheck.Options{Node: node.request.Node, Allow: cfg.EgressAllow, Kubelet: KubeletAddress(cfg), Log: node.log}
	return &Link{resumeTimeout: cfg.AgentResumeTimeout(), node: node, authorizer: dialcheck.New(options), told: make(chan struct{}), up: make(chan struct{}), services: new(sync.Map)}
}

// KubeletAddress returns where cfg has the kubelet listen. The IP is invalid for every address.
func KubeletAddress(cfg *config.Config) netip.AddrPort {
	args := process.Args(map[string]string{"address": cfg.BindAddress.String()}, cfg.KubeletArg)
	port, err := strconv.ParseUint(process.Value(args, "port"), 10, 16)
	if err != nil {
		port = defaultKubeletPort
	}
	ip, err := netip.ParseAddr(process.Value(args, "address"))
	if err != nil || ip.IsUnspecified() {
		ip = netip.Addr{}
	}
	return netip.AddrPortFrom(ip, uint16(port))
}

// Prepare makes the tunnel client, which takes a node that has joined.
func (l *Link) Prepare() {
	n := l.node
	told := sync.OnceFunc(func() { close(l.told) })
	l.client = tunnel.NewClient(tunnel.ClientOptions{
		ResumeTimeout: l.resumeTimeout,
		Seeds:         []string{n.options.Seed},
		Known:         join.TunnelServers(n.identity.Load().Servers),
		TLS:           n.tlsConfig,
		Dial:          l.dial,
		OnSettings: func(settings tunnel.Settings) {
			l.authorizer.Apply(settings)
			n.noteServers(settings.Servers)
			n.noteStep(pki.Step(settings.Credentials))
			told()
		},
		OnRejected: func(error) { background.Wake(n.rejected) },
		Log:        n.log,
	})
}

// Run holds the tunnels until ctx ends, and then drains them.
func (l *Link) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { l.client.Run(ctx) })
	// The settings come with the handshake, before the server lists the session.
	select {
	case <-l.told:
		if l.client.AwaitSession(ctx) {
			close(l.up)
		}
	case <-ctx.Done():
	}
}

// Up is closed once a first session has opened.
func (l *Link) Up() <-chan struct{} { return l.up }

func (l *Link) report(context.Context) []health.Item {
	_, item := serverlist.Sessions(l.client, l.node.options.Seed)
	// A server is ready without its own node's tunnels, since it dials that node directly.
	item.Gates = !l.node.options.Server
	return []health.Item{item}
}
