// Package datastore runs a server's etcd member, or connects to an external
// etcd. It joins and leaves clusters, elects a leader among the servers, and
// keeps the member healthy.
package datastore

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
)

// closeTimeout leaves the rest of a shutdown its share of the time.
const closeTimeout = 10 * time.Second

// Access is how another program on this host reaches the datastore. The files are empty if it needs none.
type Access struct {
	Endpoints                 []string
	CAFile, CertFile, KeyFile string
}

// Params are the Store's dependencies.
type Params struct {
	fx.In

	Live        *config.Live
	Dir         datadir.Dir
	Node        nodeinfo.Description
	Identity    *bootstrap.Identity
	Authorities *pki.Authorities
	Keeper      *pki.Keeper
	Log         *slog.Logger
}

// Store is the datastore, as one server sees it.
type Store struct {
	live     *config.Live
	dir      datadir.Dir
	name     string
	identity *bootstrap.Identity
	log      *slog.Logger
	access   Access
	client   *clientv3.Client
	member   *member // nil if the datastore is external

	// life ends at Stop, or with the cause when the server must stop.
	life    context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup
}

// New prepares the Store. Nothing listens or connects before Start.
func New(p Params) (s *Store, err error) {
	cfg := p.Live.Current()
	s = &Store{live: p.Live, dir: p.Dir, name: p.Node.Name, identity: p.Identity, log: p.Log}
	s.life, s.end = context.WithCancelCause(context.Background())
	if len(cfg.DatastoreEndpoint) > 0 {
		s.access = Access{cfg.DatastoreEndpoint, cfg.DatastoreCAFile, cfg.DatastoreCertFile, cfg.DatastoreKeyFile}
		s.client, err = externalClient(cfg)
		return s, err
	}
	if s.member, err = newMember(cfg, p); err != nil {
		return nil, err
	}
	s.client = s.member.client
	leaf := s.member.certs.client
	s.access = Access{s.client.Endpoints(), leaf.CA.CertFile, leaf.CertFile, leaf.KeyFile}
	return s, nil
}

// Client may be kept from construction on. Its calls wait for Start, so give each a deadline.
func (s *Store) Client() *clientv3.Client { return s.client }

// Access tells the API server where the datastore is.
func (s *Store) Access() Access { return s.access }

// Embedded reports whether this server runs an etcd member.
func (s *Store) Embedded() bool { return s.member != nil }

// Start returns once the datastore has a quorum, holds this server's CA keys,
// and no other server contradicts its settings. It waits as long as ctx lets it.
func (s *Store) Start(ctx context.Context) error {
	if err := s.start(ctx); err != nil {
		_ = s.Stop(context.WithoutCancel(ctx))
		return err
	}
	return nil
}

func (s *Store) start(ctx context.Context) error {
	if s.member == nil {
		if err := s.checkExternal(ctx); err != nil {
			return err
		}
	} else {
		if err := s.member.start(ctx, s.identity.Offer); err != nil {
			return err
		}
		s.running.Go(func() { s.end(s.member.supervise(s.life)) })
	}
	ctx, cancel := endingWith(ctx, s.life)
	defer cancel()
	err := waitFor(ctx, s.log, "Waiting to check the CA keys in the datastore", func(ctx context.Context) error {
		return unlessTransient(s.identity.Reconcile(ctx, s.client, s.live.Current(), s.dir, s.log))
	})
	if err != nil {
		return err
	}
	if err := MarkUsed(s.dir); err != nil {
		return err
	}
	if err := s.checkSettings(ctx); err != nil {
		return err
	}
	s.running.Go(func() { s.publishSettings(s.life) })
	return nil
}

// checkExternal waits for the external etcd, and refuses one that has lost the cluster or never had it.
func (s *Store) checkExternal(ctx context.Context) error {
	if err := awaitExternal(ctx, s.client, s.log); err != nil || !used(s.dir) {
		return err
	}
	return waitFor(ctx, s.log, waitingForExternal, func(ctx context.Context) error {
		sealed, err := bootstrap.Stored(ctx, s.client)
		if err == nil && sealed == nil {
			err = fmt.Errorf("this server has run before, but the etcd at datastore-endpoint holds no cluster; check that key, or restore that etcd; %s", emptyAdvice(s.dir))
		}
		return unlessTransient(err)
	})
}

// Wait returns why this server must stop, such as its removal from the cluster, or nil when ctx ends first.
func (s *Store) Wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case <-s.life.Done():
		return context.Cause(s.life)
	}
}

// Stop needs no quorum.
func (s *Store) Stop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	s.end(nil)
	if err := await(ctx, "stop the datastore", s.running.Wait); err != nil {
		return err
	}
	_ = s.client.Close() // its error only says that it is closed
	if s.member == nil || s.member.instance.Load() == nil {
		return nil
	}
	return s.member.instance.Load().close(ctx)
}
