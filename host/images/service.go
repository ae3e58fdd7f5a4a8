package images

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/net/http/httpproxy"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/images/internal/pull"
	"github.com/postern-project/postern/host/images/internal/share"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/tunnel"
	"github.com/postern-project/postern/host/unixsock"
)

const (
	// SharingPort is the TCP port on which a node offers images to its neighbours.
	SharingPort = share.Port
	// SystemHostsDir holds the operator's own hosts.toml files.
	SystemHostsDir = "/etc/containerd/certs.d"
)

// A Service runs beside one node's containerd.
type Service struct {
	plan    pull.Plan
	node    *agent.Node
	address netip.AddrPort // for neighbours
	socket  string         // for servers, at the end of the tunnel
	bytes   *prometheus.CounterVec
	log     *slog.Logger

	downloads share.Downloads
	proxy     atomic.Pointer[pull.Proxy] // nil before Start, and without registries.yaml
	sharing   atomic.Pointer[sharing]    // nil unless this node shares
}

type sharing struct {
	holder *share.Holder
	// lanErr is why neighbours cannot connect, or nil.
	lanErr error
}

func newService(cfg *config.Config, self nodeinfo.Description, dir datadir.Dir, node *agent.Node, link *agent.Link, metrics prometheus.Registerer, log *slog.Logger) (*Service, error) {
	plan, warnings, err := load(cfg)
	if err != nil {
		return nil, err
	}
	for _, warning := range warnings {
		log.Warn(warning)
	}
	s := &Service{
		plan: plan, node: node, address: netip.AddrPortFrom(self.InternalIPs[0], share.Port),
		socket: dir.Path("agent", "images.sock"), bytes: pull.NewCounter(), log: log,
	}
	link.Offer(share.Service, &tunnelEnd{Service: s, link: link, rejoin: rate.Sometimes{Interval: 10 * time.Minute}})
	return s, metrics.Register(s.bytes)
}

// Containerd describes the containerd that is about to start.
type Containerd struct {
	// Root is its root directory, and Conn leads to its socket.
	Root string
	Conn grpc.ClientConnInterface
	// HostsDir is for Start to fill. It will hold a secret.
	HostsDir string
	// Env holds the proxy variables that it gets beside this process's, as NAME=VALUE.
	Env []string
}

// Start returns the directory for containerd's config_path. What it starts runs in work until ctx ends.
func (s *Service) Start(ctx context.Context, work *sync.WaitGroup, c Containerd, embeddedRegistry bool) (configPath string, err error) {
	if len(s.plan.File.Registries()) == 0 {
		return SystemHostsDir, nil
	}
	plan := s.plan
	plan.Shared = embeddedRegistry && plan.File.HasMirrors()
	proxy, err := pull.Listen(pull.Options{Plan: plan, Peers: share.NewClient(s.node, s.log), Downloads: &s.downloads, WebProxy: webProxy(c.Env), Bytes: s.bytes, Log: s.log})
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithCancel(ctx)
	work.Go(func() {
		defer cancel()
		proxy.Serve(ctx)
	})
	s.sharing.Store(nil)
	if err = proxy.WriteHosts(c.HostsDir, SystemHostsDir); err == nil && plan.Shared {
		err = s.share(ctx, work, c)
	}
	if err != nil {
		cancel()
		return "", err
	}
	s.proxy.Store(proxy)
	return c.HostsDir, nil
}

func (s *Service) share(ctx context.Context, work *sync.WaitGroup, c Containerd) error {
	servers, err := unixsock.Listen(s.socket)
	if err != nil {
		return err
	}
	lan, lanErr := net.Listen("tcp", s.address.String())
	if lanErr != nil {
		lanErr = fmt.Errorf("neighbours get this node's images only through a server: %w; free that port and restart", lanErr)
		s.log.Warn("Cannot listen for neighbours", "error", lanErr)
	}
	holder, err := share.NewHolder(share.Store(filepath.Join(c.Root, "io.containerd.content.v1.content")), &s.downloads, lan, s.log)
	if err != nil {
		return errors.Join(err, servers.Close(), lan.Close())
	}
	work.Go(func() { holder.Serve(ctx, servers) })
	work.Go(func() {
		holder.Watch(ctx, c.Conn, func(registry string) bool {
			_, listed := s.plan.File.Mirrors(registry)
			return listed
		})
	})
	s.sharing.Store(&sharing{holder, lanErr})
	return nil
}

// webProxy sends pulls the way that containerd itself would.
func webProxy(env []string) httpproxy.Config {
	settings := *httpproxy.FromEnvironment()
	fields := map[string]*string{"HTTP_PROXY": &settings.HTTPProxy, "HTTPS_PROXY": &settings.HTTPSProxy, "NO_PROXY": &settings.NoProxy}
	for _, entry := range env {
		if name, value, _ := strings.Cut(entry, "="); fields[name] != nil {
			*fields[name] = value
		}
	}
	return settings
}

// tunnelEnd is what a server with embedded-registry dials.
type tunnelEnd struct {
	*Service
	link   *agent.Link
	rejoin rate.Sometimes
}

func (e *tunnelEnd) Dial(ctx context.Context) (net.Conn, error) {
	if !e.plan.File.HasMirrors() {
		return nil, fmt.Errorf("%w: private-registry lists no mirrors", tunnel.ErrRefused)
	}
	if !e.node.Cluster().EmbeddedRegistry {
		// The key was set since this node joined.
		e.rejoin.Do(e.link.Rejoin)
	}
	return unixsock.Dial(ctx, e.socket)
}

func (s *Service) report(context.Context) (items []health.Item) {
	if proxy := s.proxy.Load(); proxy != nil {
		faults := proxy.Faults()
		items = append(items, health.Item{Name: "mirrors", Healthy: len(faults) == 0, Detail: strings.Join(faults, "; ")})
	}
	item := health.Item{Name: "embedded registry", Healthy: true}
	switch state := s.sharing.Load(); {
	case state != nil && state.lanErr != nil:
		item.Healthy, item.Detail = false, state.lanErr.Error()
	case state != nil:
		item.Detail = fmt.Sprintf("sharing %d images at %s", state.holder.Shared(), s.address)
	case s.node.Cluster().EmbeddedRegistry && !s.plan.File.HasMirrors():
		item.Detail = "not used here, since private-registry lists no mirrors"
	default:
		return items
	}
	return append(items, item)
}
