package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const updateTimeout = 30 * time.Second

var errGone = errors.New("the datastore no longer holds the CA keys; restart this server, which puts them back")

// update is a compare-and-swap on the stored Identity. It returns the revision of the result.
func update(ctx context.Context, kv clientv3.KV, open func(sealed []byte) (*Identity, error), change func(*Identity) error) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, updateTimeout)
	defer cancel()
	for {
		read, err := kv.Get(ctx, Key)
		if err != nil {
			return 0, fmt.Errorf("read the datastore: %w", err)
		}
		if len(read.Kvs) == 0 {
			return 0, errGone
		}
		was, err := open(read.Kvs[0].Value)
		if err != nil {
			return 0, err
		}
		next, revision := was.clone(), read.Kvs[0].ModRevision
		if err := change(next); err != nil || next.equal(was) {
			return revision, err
		}
		if err := next.Bundle.Validate(); err != nil {
			return 0, fmt.Errorf("the changed CA keys are not whole: %w", err)
		}
		next.succeed(was)
		if next.sealed, err = next.Seal(); err != nil {
			return 0, err
		}
		written, err := kv.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(Key), "=", revision)).Then(clientv3.OpPut(Key, string(next.sealed))).Commit()
		if err != nil {
			return 0, fmt.Errorf("write to the datastore: %w", err)
		}
		if written.Succeeded {
			return written.Header.Revision, nil
		}
	}
}
