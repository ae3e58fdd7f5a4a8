// Package controlplane runs the stock API server, controller manager and scheduler.
package controlplane

import (
	"context"
	"log/slog"
	"path/filepath"
	"time"

	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/kubeconfig"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/process"
)

// SystemKubeconfig is where root's server writes the admin kubeconfig by default.
const SystemKubeconfig = "/etc/postern/postern.yaml"

// Params are the ControlPlane's dependencies.
type Params struct {
	fx.In

	Config      *config.Config
	Dir         datadir.Dir
	Node        nodeinfo.Description
	Ports       Ports
	Programs    Programs
	Authorities *pki.Authorities
	Keeper      *pki.Keeper
	Store       *datastore.Store
	Children    *process.Supervisor
	Log         *slog.Logger
}

// ControlPlane starts and stops the programs.
type ControlPlane struct {
	cfg         *config.Config
	dir         datadir.Dir
	ports       Ports
	programs    Programs
	authorities *pki.Authorities
	store       *datastore.Store
	children    *process.Supervisor
	log         *slog.Logger

	// running ends when the API server stops.
	running context.Context
	stop    context.CancelFunc

	certs      *certificates
	client     kubernetes.Interface
	api        *process.Child // nil before StartAPI
	components []*process.Child
}

// New issues the programs' certificates and writes the admin kubeconfig. It starts nothing.
func New(p Params) (*ControlPlane, error) {
	certs, err := newCertificates(p)
	if err != nil {
		return nil, err
	}
	c := &ControlPlane{
		cfg: p.Config, dir: p.Dir, ports: p.Ports, programs: p.Programs, authorities: p.Authorities,
		store: p.Store, children: p.Children, log: p.Log, certs: certs,
	}
	c.running, c.stop = context.WithCancel(context.Background())
	if c.client, err = c.access(certs.postern).Client(); err != nil {
		return nil, err
	}
	p.Keeper.OnRenew(func() { go c.rewriteAdminKubeconfig() })
	return c, rotating{c}.WriteCAFiles()
}

// Client returns Postern's own client, which may be held before the API server runs.
func (c *ControlPlane) Client() kubernetes.Interface { return c.client }

// Kubeconfig returns the path of the admin kubeconfig.
func (c *ControlPlane) Kubeconfig() string {
	switch {
	case c.cfg.WriteKubeconfig != "":
		return c.cfg.WriteKubeconfig
	case c.cfg.DataDir == config.SystemDataDir:
		return SystemKubeconfig
	}
	return c.dir.Path("kubeconfig.yaml")
}

func (c *ControlPlane) access(leaf *pki.Leaf) kubeconfig.Access {
	return kubeconfig.Access{Address: c.ports.Direct().String(), CAFile: c.authorities.Server.CertFile, CertFile: leaf.CertFile, KeyFile: leaf.KeyFile}
}

// StartAPI launches the API server. It does not wait for it, since becoming
// ready may take a webhook, which takes the route index, which starts next.
func (c *ControlPlane) StartAPI() (err error) {
	if err := atomicfile.Write(c.egressSelectorFile(), egressSelector(c.cfg.EgressSocket, c.cfg.EgressControlPlaneSocket), 0o600); err != nil {
		return err
	}
	flags, err := c.apiServerFlags(c.store.Access())
	if err != nil {
		return err
	}
	c.api, err = c.start(apiServer, flags, 8*time.Second)
	return err
}

// StopAPI returns once the API server is gone.
func (c *ControlPlane) StopAPI(ctx context.Context) error {
	c.stop()
	return c.api.Stop(ctx)
}

// StartComponents waits for the API server, and then launches the programs that need it.
func (c *ControlPlane) StartComponents(ctx context.Context) error {
	slow := time.AfterFunc(time.Minute, func() {
		c.log.Warn("The API server is slow to become ready; still waiting", "log", c.api.Status().LogFile)
	})
	defer slow.Stop()
	if err := c.api.WaitReady(ctx, c.probe); err != nil {
		return err
	}
	c.log.Info("API server is ready", "kubeconfig", c.Kubeconfig())
	for _, component := range []struct {
		name  string
		leaf  *pki.Leaf
		flags func(kubeconfig string) (cmdline.Flags, error)
	}{{controllerManager, c.certs.manager, c.managerFlags}, {scheduler, c.certs.scheduler, c.schedulerFlags}} {
		if _, enabled := c.programs[component.name]; !enabled {
			continue
		}
		path := filepath.Join(c.dir.TLS(), component.name+".kubeconfig")
		if err := c.access(component.leaf).Write(path); err != nil {
			return err
		}
		flags, err := component.flags(path)
		if err != nil {
			return err
		}
		child, err := c.start(component.name, flags, 3*time.Second)
		if err != nil {
			return err
		}
		c.components = append(c.components, child)
	}
	return nil
}

// StopComponents returns once the controller manager and the scheduler are gone.
func (c *ControlPlane) StopComponents(ctx context.Context) {
	for _, child := range c.components {
		_ = child.Stop(ctx)
	}
}

func (c *ControlPlane) start(name string, flags cmdline.Flags, grace time.Duration) (*process.Child, error) {
	env := process.NoProxy(c.proxyExceptions(name, flags)...)
	return c.children.Start(process.Spec{Name: name, Path: c.programs[name], Args: flags.Args(), Env: env, Grace: grace})
}

func (c *ControlPlane) probe(ctx context.Context) error {
	return c.client.CoreV1().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
}
