// Package etcdlease holds the etcd leases under which a server keeps records and locks while it lives.
package etcdlease

import (
	"context"
	"errors"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
)

const (
	// TTL is how long the records and locks of a server that has died stay.
	TTL           = 10 * time.Second
	grantTimeout  = 5 * time.Second
	revokeTimeout = time.Second
)

// ErrLost is for a holder to return when Done closes.
var ErrLost = errors.New("the lease was lost")

// A Lease is renewed until it is closed, or its context ends. Unlike a
// bare concurrency.Session, it never waits long for a quorum that is gone.
type Lease struct{ *concurrency.Session }

// Hold takes a lease. Close it.
func Hold(ctx context.Context, client *clientv3.Client) (Lease, error) {
	granting, cancel := context.WithTimeout(ctx, grantTimeout)
	defer cancel()
	granted, err := client.Grant(granting, int64(TTL.Seconds()))
	if err != nil {
		return Lease{}, err
	}
	session, err := concurrency.NewSession(client, concurrency.WithLease(granted.ID), concurrency.WithContext(ctx))
	return Lease{session}, err
}

// Close removes what is kept under the lease.
func (l Lease) Close() {
	l.Orphan()
	revoking, cancel := context.WithTimeout(context.Background(), revokeTimeout)
	defer cancel()
	_, _ = l.Client().Revoke(revoking, l.Lease()) // or else it expires
}
