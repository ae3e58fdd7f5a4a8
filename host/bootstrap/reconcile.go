package bootstrap

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/token"
)

// Propose stores sealed unless the datastore already holds an Identity, and returns the one that stands.
func Propose(ctx context.Context, kv clientv3.KV, sealed []byte) ([]byte, error) {
	resp, err := kv.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(Key), "=", 0)).
		Then(clientv3.OpPut(Key, string(sealed))).Else(clientv3.OpGet(Key)).Commit()
	if err != nil || resp.Succeeded {
		return sealed, err
	}
	return resp.Responses[0].GetResponseRange().Kvs[0].Value, nil
}

// Stored returns the sealed Identity in the datastore, or nil.
func Stored(ctx context.Context, kv clientv3.KV) ([]byte, error) {
	resp, err := kv.Get(ctx, Key)
	if err != nil || len(resp.Kvs) == 0 {
		return nil, err
	}
	return resp.Kvs[0].Value, nil
}

// Reconcile stores the Identity in a new datastore. From an old one it takes over the changes that
// this server has missed. It never replaces stored keys: they are what a snapshot restores.
func (id *Identity) Reconcile(ctx context.Context, kv clientv3.KV, cfg *config.Config, dir datadir.Dir, log *slog.Logger) error {
	sealed, err := Stored(ctx, kv)
	if err == nil && sealed == nil {
		if sealed, err = id.Seal(); err == nil {
			sealed, err = Propose(ctx, kv, sealed)
		}
	}
	if err != nil {
		return fmt.Errorf("store the CA keys: %w", err)
	}
	stored, err := id.open(dir, sealed)
	if err != nil {
		return err
	}
	if configured, _ := token.Parse(cfg.AgentToken); stored.takesAgentToken(configured.Password) { // Load has checked it
		open := func(sealed []byte) (*Identity, error) { return stored.open(dir, sealed) }
		if _, err = update(ctx, kv, open, func(next *Identity) error {
			if next.takesAgentToken(configured.Password) {
				next.Secrets.Agent = configured.Password
			}
			stored = next
			return nil
		}); err != nil {
			return fmt.Errorf("store the new agent-token: %w", err)
		}
	}
	if !stored.equal(id) {
		log.Info("Taking over the keys and tokens in the datastore, which have changed")
	}
	if err := stored.replaceOnDisk(dir); err != nil {
		return err
	}
	stored.Offer = id.Offer
	*id = *stored
	return nil
}

// takesAgentToken reports whether a configured agent-token is a new one.
func (id *Identity) takesAgentToken(password string) bool {
	_, former := id.history.replaced(password)
	return password != "" && password != id.Secrets.Agent && !former
}

// open returns the Identity in sealed, if that is id's cluster at some point in time.
func (id *Identity) open(dir datadir.Dir, sealed []byte) (*Identity, error) {
	if bytes.Equal(sealed, id.sealed) {
		return id, nil
	}
	stored, err := unsealAt(dir, sealed, token.Token{Password: id.Secrets.Server})
	switch {
	case errors.Is(err, ErrWrongToken):
		return nil, fmt.Errorf("%w in the datastore; if it was rotated while this server was down, start with the new one; otherwise move %s and %s away, and start with the token that belongs to this data", err, dir.TLS(), dir.TokenFile())
	case err != nil:
		return nil, err
	case !stored.sameCluster(id):
		return nil, fmt.Errorf("the CA keys in %s are not those in the datastore; move that directory away, and the next start takes the datastore's", dir.TLS())
	}
	return stored, nil
}
