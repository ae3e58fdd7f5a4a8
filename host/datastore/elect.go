package datastore

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/postern-project/postern/host/internal/etcdlease"
	"github.com/postern-project/postern/host/internal/retry"
)

const leaderPrefix = "/postern/leader"

// tryLock takes a lock of the whole cluster, or fails with concurrency.ErrLocked.
func tryLock(ctx context.Context, client *clientv3.Client, name string) (unlock func(), err error) {
	lease, err := etcdlease.Hold(ctx, client)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := concurrency.NewMutex(lease.Session, name).TryLock(ctx); err != nil {
		lease.Close()
		return nil, err
	}
	return lease.Close, nil
}

// withSessions calls work for one session after another until ctx ends. Work's context ends with its session.
func (s *Store) withSessions(ctx context.Context, work func(context.Context, *concurrency.Session)) {
	_ = retry.Do(ctx, retry.Policy{Pause: retryEvery}, func() error {
		lease, err := etcdlease.Hold(ctx, s.client)
		if err != nil {
			return err // no quorum, which the health report shows
		}
		defer lease.Close()
		work(lease.Ctx(), lease.Session)
		return concurrency.ErrSessionExpired
	})
}

// Lead implements controllers.Elector. The election is held in etcd, so that it needs no API write.
func (s *Store) Lead(ctx context.Context, work func(context.Context)) {
	s.withSessions(ctx, func(term context.Context, session *concurrency.Session) {
		if s.campaign(term, session) == nil {
			s.log.Info("This server now runs the cluster-wide controllers")
			work(term)
		}
	})
}

// campaign waits until this session's candidacy is the oldest. The client's own
// Election would do, but that it cannot be cancelled without a quorum.
func (s *Store) campaign(ctx context.Context, session *concurrency.Session) error {
	// One key for each server, so a restart replaces its former self at once, and keeps its place.
	key := leaderPrefix + "/" + s.name
	if _, err := s.client.Put(ctx, key, "", clientv3.WithLease(session.Lease())); err != nil {
		return err
	}
	for {
		first, err := s.client.Get(ctx, leaderPrefix+"/", clientv3.WithFirstCreate()...)
		if err != nil {
			return err
		}
		if len(first.Kvs) == 0 {
			return concurrency.ErrSessionExpired
		}
		if clientv3.LeaseID(first.Kvs[0].Lease) == session.Lease() {
			return nil
		}
		watching, cancel := context.WithCancel(ctx)
		<-s.client.Watch(watching, string(first.Kvs[0].Key), clientv3.WithRev(first.Header.Revision+1))
		cancel()
	}
}
