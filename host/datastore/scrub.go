package datastore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/postern-project/postern/host/internal/retry"
)

// Scrub drops the history before revision, and rewrites this server's database without the free
// pages that still hold it. An external etcd is only compacted, since a pause of it is its operator's to choose.
func (s *Store) Scrub(ctx context.Context, revision int64) error {
	compacting, cancel := context.WithTimeout(ctx, compactWait)
	defer cancel()
	// If another server was first, the call fails, but only once this member has done the work.
	if _, err := s.client.Compact(compacting, revision, clientv3.WithCompactPhysical()); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return fmt.Errorf("compact etcd: %w", err)
	}
	if s.member == nil {
		return nil
	}
	waiting := retry.Policy{Pause: 200 * time.Millisecond, Final: func(err error) bool {
		return !errors.Is(err, concurrency.ErrLocked) && !errors.Is(err, errSaving)
	}}
	if err := retry.Do(ctx, waiting, func() error { return s.member.scrubInTurn(ctx) }); err != nil {
		return fmt.Errorf("defragment etcd: %w", err)
	}
	return nil
}

var errSaving = errors.New("a snapshot is being saved")

func (m *member) scrubInTurn(ctx context.Context) error {
	unlock, err := tryLock(ctx, m.client, defragLock)
	if err != nil {
		return err
	}
	defer unlock()
	if !m.database.TryLock() {
		return errSaving
	}
	defer m.database.Unlock()
	// A leader that pauses holds up every write, but a change of leader costs more than a short pause.
	if server := m.instance.Load().Server; server.Backend().SizeInUse() > minWaste {
		if err := server.TryTransferLeadershipOnShutdown(); err != nil {
			return err
		}
	}
	return m.rewriteDatabase()
}
