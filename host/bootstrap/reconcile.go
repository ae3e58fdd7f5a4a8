package bootstrap

import (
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

// Reconcile stores the Identity in a new datastore, and checks it against an
// old one. It never replaces stored keys: they are what a snapshot restores.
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
	stored, err := Unseal(sealed, token.Token{Password: id.Secrets.Server})
	switch {
	case errors.Is(err, ErrWrongToken):
		return fmt.Errorf("%w in the datastore; move %s and %s away, and start with the token that belongs to this data", err, dir.TLS(), dir.TokenFile())
	case err != nil:
		return err
	case !stored.Bundle.Equal(id.Bundle):
		return fmt.Errorf("the CA keys in %s are not those in the datastore; move that directory away, and the next start takes the datastore's", dir.TLS())
	case stored.Secrets.Agent == id.Secrets.Agent:
		return nil
	case cfg.AgentToken == "":
		log.Warn("Another server has changed agent-token; restart this server once more to accept the new one")
		return id.writeToken(dir.AgentTokenFile(), token.AgentUser, stored.Secrets.Agent)
	}
	if sealed, err = id.Seal(); err == nil {
		_, err = kv.Put(ctx, Key, string(sealed))
	}
	if err != nil {
		return fmt.Errorf("store the new agent-token: %w", err)
	}
	return nil
}
