package datastore

import (
	"context"
	"errors"
	"log/slog"
	"math"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/nodeinfo"
)

// An OfflineMember is this server's member as a reset needs it: it runs on data that is not live yet, and opens no port.
type OfflineMember struct {
	config *embed.Config
	log    *slog.Logger
}

// NewOfflineMember returns the member that a start with cfg would run.
func NewOfflineMember(cfg *config.Config, dir datadir.Dir, log *slog.Logger) (*OfflineMember, error) {
	node, err := nodeinfo.Describe(cfg)
	if err != nil {
		return nil, err
	}
	ec, _, err := memberConfig(cfg, dir, node)
	if err != nil {
		return nil, err
	}
	// Not even loopback is open, where an API server left over from a crash would connect and write.
	ec.ListenPeerUrls, ec.ListenClientUrls, ec.ListenClientHttpUrls, ec.ListenMetricsUrls = nil, nil, nil, nil
	// With no peer to wait for, a long election time-out would only be most of a restore.
	ec.TickMs, ec.ElectionMs = 10, 100
	// Ticks that fast can start an election during a long replay, which is fatal once etcd has dropped entries.
	ec.SnapshotCatchUpEntries = math.MaxUint64
	// Data over the size limit is dealt with by the next start.
	ec.QuotaBackendBytes = -1
	return &OfflineMember{config: ec, log: log}, nil
}

// Name is the member's name.
func (m *OfflineMember) Name() string { return m.config.Name }

// PeerURL is where other members will reach it.
func (m *OfflineMember) PeerURL() string { return m.config.AdvertisePeerUrls[0].String() }

// Replay runs the one-member cluster in etcdDir until its database holds all of its log.
func (m *OfflineMember) Replay(ctx context.Context, etcdDir string) error {
	return m.run(ctx, etcdDir, func(ctx context.Context, _ *instance, client *clientv3.Client) error {
		_, err := client.Get(ctx, generationKey)
		return err
	})
}

// Initialize proves that the one-member cluster in etcdDir starts and takes writes,
// and marks it as the successor of the live one. It drops what was bound to the
// former members: their alarms, locks and records, and any keys under prefixes.
func (m *OfflineMember) Initialize(ctx context.Context, etcdDir string, prefixes ...string) error {
	former, _ := readState(m.config.Dir) // the live data may be damaged or gone
	return m.run(ctx, etcdDir, func(ctx context.Context, e *instance, client *clientv3.Client) error {
		m.log.Info("Checking the new data in an etcd that accepts no connections")
		if _, err := client.AlarmDisarm(ctx, &clientv3.AlarmMember{}); err != nil {
			return err
		}
		for _, prefix := range append(prefixes, ServersPrefix, leaderPrefix+"/", settingsPrefix, defragLock+"/", joinLock+"/") {
			if _, err := client.Delete(ctx, prefix, clientv3.WithPrefix()); err != nil {
				return err
			}
		}
		generation, err := ensureGeneration(ctx, client, e.Server.Cluster().ID().String(), m.Name(), former.Generation)
		if err != nil {
			return err
		}
		m.log.Info("The new data takes reads and writes", "revision", e.Server.KV().Rev())
		return state{PeerURL: m.PeerURL(), Generation: generation}.write(etcdDir)
	})
}

func (m *OfflineMember) run(ctx context.Context, etcdDir string, use func(context.Context, *instance, *clientv3.Client) error) error {
	ec := *m.config
	ec.Dir = etcdDir
	e, err := startInstance(ctx, ec, m.log)
	if err != nil {
		return err
	}
	running, cancel := endingWith(ctx, e.alive)
	defer cancel()
	if err = e.awaitReady(running, func() error { return nil }); err == nil {
		client := v3client.New(e.Server)
		err = use(running, e, client)
		_ = client.Close() // its error only says that it is closed
	}
	if err != nil && running.Err() != nil {
		err = context.Cause(running)
	}
	if closeErr := e.close(context.WithoutCancel(ctx)); !errors.Is(err, closeErr) {
		err = errors.Join(err, closeErr)
	}
	return err
}
