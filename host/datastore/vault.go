package datastore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/etcdfile"
)

// NewVault opens the datastore as far as is possible without CA keys. It
// refuses each state of the data directory in which a start would serve an
// empty cluster in the place of an existing one.
func NewVault(cfg *config.Config, dir datadir.Dir, log *slog.Logger) (bootstrap.Vault, error) {
	hasData := HasData(dir.Etcd())
	if len(cfg.DatastoreEndpoint) > 0 {
		if hasData {
			return nil, fmt.Errorf("datastore-endpoint is set, but %s holds an embedded etcd's data, which would be left behind; "+
				"remove the key, or move the data to that etcd with a snapshot and then move the directory away", dir.Etcd())
		}
		return externalVault{cfg: cfg, log: log}, nil
	}
	st, err := readState(dir.Etcd())
	if err != nil {
		return nil, err
	}
	if err := setAsideIfEmpty(dir, st, log); err != nil {
		return nil, err
	}
	hasData = HasData(dir.Etcd())
	database := etcdfile.DatabasePath(dir.Etcd())
	switch {
	case hasData && !st.Joining:
		err := etcdfile.CheckDatabase(database)
		if err == nil {
			_, err = etcdfile.ReadHead(database)
		}
		if err != nil && (st.Generation.ID != "" || !errors.Is(err, fs.ErrNotExist)) {
			return nil, unreadable(dir, fmt.Errorf("%s: %w", database, err))
		}
	case !hasData && !st.Joining && st.Generation.ID != "":
		return nil, unreadable(dir, fmt.Errorf("the log in %s is missing", etcdfile.WALPath(dir.Etcd())))
	case !hasData && cfg.Server == "" && st.Joining:
		return nil, fmt.Errorf("this server was joining a cluster; set server to go on, or delete %s to start a cluster of its own", dir.Server())
	case !hasData && cfg.Server == "" && used(dir):
		return nil, fmt.Errorf("this server has run before, but has no data in %s; mount its disk, set server to rejoin the others, "+
			"set datastore-endpoint if it had one, or restore a snapshot with --cluster-reset; %s", dir.Etcd(), emptyAdvice(dir))
	}
	return embeddedVault{dir: dir, hasData: hasData, joining: !hasData && cfg.Server != ""}, nil
}

func used(dir datadir.Dir) bool {
	_, err := os.Stat(usedMarker(dir))
	return err == nil
}

// setAsideIfEmpty lets a first start that was killed begin again: etcd cannot start on
// a log that it has made but not yet written to. No client has seen that member.
func setAsideIfEmpty(dir datadir.Dir, st state, log *slog.Logger) error {
	if st.PeerURL == "" || st.Joining || st.Generation.ID != "" || used(dir) || !HasData(dir.Etcd()) {
		return nil
	}
	if head, err := etcdfile.ReadHead(etcdfile.DatabasePath(dir.Etcd())); head.Revision > 0 || err != nil && !etcdfile.IsDamage(err) {
		return nil
	}
	old, _ := OldDir(dir)
	log.Warn("The first start of this server was cut short before etcd held any data; starting over", "kept", old)
	return errors.Join(os.Rename(dir.Etcd(), old), atomicfile.SyncDir(dir.DB()))
}

type embeddedVault struct {
	dir              datadir.Dir
	hasData, joining bool
}

func (v embeddedVault) Joining() bool { return v.joining }

func (v embeddedVault) Sealed(context.Context) ([]byte, error) {
	if !v.hasData {
		return nil, nil
	}
	sealed, err := etcdfile.Get(etcdfile.DatabasePath(v.dir.Etcd()), bootstrap.Key)
	if err == nil && sealed == nil {
		err = errors.New("it holds no CA keys, and those on disk are incomplete")
	}
	if err != nil {
		return nil, unreadable(v.dir, err)
	}
	return sealed, nil
}

// Propose cannot race with another server: the keys go to disk first, and into etcd once it runs.
func (embeddedVault) Propose(_ context.Context, sealed []byte) ([]byte, error) { return sealed, nil }

type externalVault struct {
	cfg *config.Config
	log *slog.Logger
}

func (externalVault) Joining() bool { return false }

func (v externalVault) Sealed(ctx context.Context) ([]byte, error) {
	return v.with(ctx, bootstrap.Stored)
}

func (v externalVault) Propose(ctx context.Context, sealed []byte) ([]byte, error) {
	return v.with(ctx, func(ctx context.Context, kv clientv3.KV) ([]byte, error) { return bootstrap.Propose(ctx, kv, sealed) })
}

func (v externalVault) with(ctx context.Context, use func(context.Context, clientv3.KV) ([]byte, error)) ([]byte, error) {
	client, err := externalClient(v.cfg)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	if err := awaitExternal(ctx, client, v.log); err != nil {
		return nil, err
	}
	var sealed []byte
	err = waitFor(ctx, v.log, waitingForExternal, func(ctx context.Context) (err error) {
		sealed, err = use(ctx, client)
		return unlessTransient(err)
	})
	if err != nil {
		return nil, fmt.Errorf("datastore-endpoint: %w", err)
	}
	return sealed, nil
}
