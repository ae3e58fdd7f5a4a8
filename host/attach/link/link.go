// Package link is the agent of a cluster that Postern does not run: tunnels and nothing else.
package link

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/fx"
	"k8s.io/client-go/rest"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/attach/internal/handshake"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/dialcheck"
	"github.com/postern-project/postern/host/internal/kubeapi"
	"github.com/postern-project/postern/host/internal/serverlist"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

const (
	// informWait is how long a new agent holds back for the list of its pods. Once
	// connected it takes every dial from its predecessor, and would refuse them.
	informWait = 5 * time.Second
	// searchWait is how long a server out of reach keeps the agent unready, and so holds up a rolling update.
	searchWait = 20 * time.Second
)

// Module holds the tunnels from start to stop.
var Module = fx.Module("link",
	fx.Provide(New, func(l *Link) health.Out { return health.Out{Check: health.Check{Name: "tunnel", Report: l.report}} }),
	fx.Invoke(run),
)

// Link is a node's tunnels to attached servers.
type Link struct {
	seed        string
	trust       *trust
	credentials *credentials
	authorizer  *dialcheck.Authorizer
	client      *tunnel.Client

	announced atomic.Pointer[[]tunnel.ServerInfo]
	up        chan struct{}
	upAt      time.Time   // written before up is closed
	settled   atomic.Bool // it has held a session to each server, or searched for long enough
}

// New returns a Link that connects once it is run.
func New(cfg *config.Config, dir datadir.Dir, node nodeinfo.Description, access *rest.Config, log *slog.Logger) (l *Link, err error) {
	l = &Link{up: make(chan struct{})}
	l.announced.Store(new([]tunnel.ServerInfo))
	joinToken, _ := token.Parse(cfg.Token) // checked by config, or empty
	if l.seed, err = join.Address(cfg.Server); err != nil {
		return nil, err
	}
	if l.trust, err = newTrust(cfg, joinToken, access, log); err != nil {
		return nil, err
	}
	if l.credentials, err = newCredentials(cfg, joinToken, log); err != nil {
		return nil, err
	}
	l.authorizer = dialcheck.New(dialcheck.Options{
		Node: node, Allow: cfg.EgressAllow, Kubelet: agent.KubeletAddress(cfg), Log: log,
		InPod: os.Getenv("KUBERNETES_SERVICE_HOST") != "", Memory: dir.Path("agent", "pods.json"),
	})
	l.client = tunnel.NewClient(tunnel.ClientOptions{
		Seeds: []string{l.seed}, TLS: l.tlsConfig, Header: l.credentials.header, Dial: l.authorizer.Dial, Log: log,
		ResumeTimeout: cfg.AgentResumeTimeout(),
		OnSettings: func(settings tunnel.Settings) {
			l.authorizer.Apply(settings)
			l.announced.Store(&settings.Servers)
		},
	})
	return l, nil
}

func (l *Link) tlsConfig() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		// The check is for the configured host, whichever server's own address is dialled.
		InsecureSkipVerify:   true,
		VerifyConnection:     func(state tls.ConnectionState) error { return l.trust.verify(state.PeerCertificates) },
		GetClientCertificate: l.credentials.clientCertificate,
	}
}

func run(lc fx.Lifecycle, l *Link, access *rest.Config, log *slog.Logger) error {
	api, err := kubeapi.NewCore(access)
	if err != nil {
		return fmt.Errorf("kubeconfig: its credentials cannot be used: %w", err)
	}
	lc = startup.Add(lc, startup.Step{Name: "tunnels", Gives: startup.TunnelsHeld})
	lc.Append(background.Hook(func(ctx context.Context) {
		if err := l.authorizer.Run(ctx, api); err != nil {
			log.Error("Cannot watch this node's pods, so dials to them may be refused", "error", err)
		}
	}))
	lc.Append(fx.StartHook(l.trust.learn))
	lc.Append(background.Hook(l.trust.follow))
	lc.Append(background.Hook(func(ctx context.Context) {
		if l.client.AwaitSession(ctx) {
			l.upAt = time.Now()
			close(l.up)
		}
	}))
	lc.Append(background.Hook(func(ctx context.Context) {
		select {
		case <-l.authorizer.Informed():
		case <-time.After(informWait):
		case <-ctx.Done():
		}
		l.client.Run(ctx)
	}))
	return nil
}

// Up is closed once a first session has opened.
func (l *Link) Up() <-chan struct{} { return l.up }

func (l *Link) report(context.Context) []health.Item {
	have, sessions := serverlist.Sessions(l.client, l.seed)
	var missing []string
	for _, server := range *l.announced.Load() {
		if server.ID != handshake.UnknownServer && !slices.Contains(have, server.ID) {
			missing = append(missing, server.ID)
		}
	}
	if closed(l.up) && (len(missing) == 0 || time.Since(l.upAt) > searchWait) {
		l.settled.Store(true)
	}
	items := []health.Item{sessions}
	if len(have) > 0 && len(missing) > 0 {
		items = append(items, health.Item{Name: "servers", Gates: !l.settled.Load(), Detail: fmt.Sprintf(
			"no session to %s; %s must spread connections over all servers, or each needs an advertise-address", strings.Join(missing, ", "), l.seed)})
	}
	if !closed(l.authorizer.Informed()) {
		items = append(items, health.Item{Name: "pods", Detail: "this node's pods have not been listed, so dials to them may be refused; check the kubeconfig and its rights"})
	}
	if certificate := l.credentials.certificate; certificate != nil {
		items = append(items, certificate.Health())
	}
	return items
}

func closed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
