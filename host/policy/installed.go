package policy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/etcdlease"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/policy/internal/artifact"
	"github.com/postern-project/postern/host/policy/internal/store"
)

const reportPrefix = "/postern/policy-reports/"

// installed is a version of a module in the datastore.
type installed struct {
	store.Version

	module  content
	options map[string]string
}

// resolve lays the options that were given at the install over a server's own.
func (i installed) resolve(options config.Policy) (content, config.Policy) {
	module := i.module
	module.origin, module.version = OriginInstalled, i.Number
	for _, name := range InstallOptions() {
		if text, given := i.options[name]; given {
			if err := options.Set(name, text); err != nil {
				module.err = fmt.Errorf("its option %s is invalid: %w", name, err)
			}
		}
	}
	return module, options
}

// Servers names the servers of a managed cluster.
type Servers interface {
	Self() string
	// Live includes Self.
	Live() []string
}

// cluster keeps the chain up to date with the installed modules, and tells the other servers what it runs.
type cluster struct {
	chain   *Chain
	store   *store.Store
	reports *mirror.Map[Report]
	servers Servers
	log     *slog.Logger
	changed chan struct{}
}

func newCluster(chain *Chain, client *clientv3.Client, servers Servers, log *slog.Logger) *cluster {
	c := &cluster{chain, store.New(client, log), mirror.New[Report](client, reportPrefix, log), servers, log, make(chan struct{}, 1)}
	c.store.Histories.OnChange(func(string) { background.Wake(c.changed) })
	chain.mu.Lock()
	defer chain.mu.Unlock()
	chain.loader.awaitInstalled = true
	return c
}

// follow runs until ctx ends. The store's histories must have been loaded.
func (c *cluster) follow(ctx context.Context) {
	var known map[string]installed
	pace := retry.Policy{Pause: 250 * time.Millisecond, MaxPause: 2 * time.Second, Log: c.log, Warning: "Cannot read the installed policies; the chain stays as it is"}
	for {
		var err error
		if known, err = retry.Until(ctx, pace, func() (map[string]installed, error) { return c.readAll(ctx, known) }); err != nil {
			return
		}
		c.chain.mu.Lock()
		c.chain.loader.installed, c.chain.loader.awaitInstalled = known, false
		c.chain.mu.Unlock()
		c.chain.reload(false)
		select {
		case <-c.changed:
		case <-ctx.Done():
			return
		}
	}
}

func (c *cluster) readAll(ctx context.Context, known map[string]installed) (all map[string]installed, err error) {
	all = map[string]installed{}
	for _, history := range c.store.Histories.Values() {
		i := known[history.Name]
		if last := history.Last(); i.ID == last.ID && i.module.err == nil {
			i.Version = last
		} else if i, err = c.read(ctx, last); err != nil {
			return nil, err
		}
		all[history.Name] = i
	}
	return all, nil
}

// read returns an error only if reading again may help. Damage is the module's own error.
func (c *cluster) read(ctx context.Context, v store.Version) (installed, error) {
	if v.Removed {
		return installed{Version: v}, nil
	}
	var stored artifact.Stored
	encoded, err := c.store.Read(ctx, v)
	if err == nil {
		stored, err = artifact.Decode(encoded)
	} else if !errors.Is(err, store.ErrDamaged) {
		return installed{}, err
	}
	return installed{v, newContent(stored.Artifact, err), stored.Options}, nil
}

// publish keeps this server's report in the datastore until ctx ends.
func (c *cluster) publish(ctx context.Context) {
	_, _ = retry.Until(ctx, retry.Policy{Pause: time.Second}, func() (struct{}, error) {
		lease, err := c.store.Lease(ctx)
		if err != nil {
			return struct{}{}, err
		}
		defer lease.Close()
		for published := (*Report)(nil); ; {
			if report := c.chain.Report(); report != nil && !reflect.DeepEqual(report, published) {
				if err := c.reports.Put(ctx, c.servers.Self(), *report, clientv3.WithLease(lease.Lease())); err != nil {
					return struct{}{}, err
				}
				published = report
			}
			select {
			case <-c.chain.scanned:
			case <-lease.Done():
				return struct{}{}, etcdlease.ErrLost
			case <-ctx.Done():
				return struct{}{}, nil
			}
		}
	})
}

// Reports implements [Peers].
func (c *cluster) Reports() map[string]*Report {
	reports := map[string]*Report{}
	for _, server := range slices.DeleteFunc(c.servers.Live(), func(name string) bool { return name == c.servers.Self() }) {
		reports[server] = nil
		if entry := c.reports.Cached(server); entry.Exists() {
			reports[server] = &entry.Value
		}
	}
	return reports
}
