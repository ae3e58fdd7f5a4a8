package datastore

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/postern-project/postern/host/internal/retry"
)

const (
	leaderPrefix = "/postern/leader"
	// sessionTTL is how long a dead server keeps its leadership and its published settings.
	sessionTTL = 10 * time.Second
)

// newSession returns a lease that is kept alive, and a function that gives it up without waiting long for a quorum.
func newSession(ctx context.Context, client *clientv3.Client) (*concurrency.Session, func(), error) {
	granting, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	lease, err := client.Grant(granting, int64(sessionTTL.Seconds()))
	if err != nil {
		return nil, nil, err
	}
	session, err := concurrency.NewSession(client, concurrency.WithLease(lease.ID), concurrency.WithContext(ctx))
	if err != nil {
		return nil, nil, err
	}
	return session, func() {
		session.Orphan()
		revoking, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_, _ = client.Revoke(revoking, lease.ID) // or else it expires
	}, nil
}

// tryLock takes a lock of the whole cluster, or fails with concurrency.ErrLocked.
func tryLock(ctx context.Context, client *clientv3.Client, name string) (unlock func(), err error) {
	session, release, err := newSession(ctx, client)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := concurrency.NewMutex(session, name).TryLock(ctx); err != nil {
		release()
		return nil, err
	}
	return release, nil
}

// withSessions calls work for one session after another until ctx ends. Work's context ends with its session.
func (s *Store) withSessions(ctx context.Context, work func(context.Context, *concurrency.Session)) {
	_ = retry.Do(ctx, retry.Policy{Pause: retryEvery}, func() error {
		session, release, err := newSession(ctx, s.client)
		if err != nil {
			return err // no quorum, which the health report shows
		}
		defer release()
		work(session.Ctx(), session)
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
