package bootstrap

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/token"
)

// LiveModule provides *Live, has joins follow it, and serves postern token rotate.
var LiveModule = fx.Module("live identity",
	fx.Provide(func(lc fx.Lifecycle, id *Identity, dir datadir.Dir, client *clientv3.Client, servers *rollout.Servers, log *slog.Logger) *Live {
		l := NewLive(id, dir, client, servers, log)
		startup.Add(lc, startup.Step{Name: "identity changes", Needs: startup.DatastoreUp}).Append(background.Hook(l.Run))
		return l
	}, newRotator),
	fx.Invoke(func(l *Live, gate *join.Gate, nodes *join.Registry) {
		gate.Follow(l)
		nodes.Follow(l)
	}),
)

// A Part of a server acts on changes to the Identity.
type Part interface {
	// Apply is called once the datastore is up and after each change, when id is on disk. It may miss
	// a state that was soon replaced, and must not modify id. It may block: ctx ends at the stop, or
	// when there is a newer Identity. An error is reported to the other servers, and the call repeated.
	Apply(ctx context.Context, id *Identity) error
}

// Live is the Identity of a running server. It follows the datastore, and writes each change to disk.
type Live struct {
	dir     datadir.Dir
	client  *clientv3.Client
	servers *rollout.Servers
	log     *slog.Logger
	parts   map[rollout.Topic]Part // fixed once Run begins
	current atomic.Pointer[version]
}

type version struct {
	id       *Identity
	revision int64 // zero until Run has read the datastore
	replaced chan struct{}
}

// NewLive returns a Live that holds id until Run.
func NewLive(id *Identity, dir datadir.Dir, client *clientv3.Client, servers *rollout.Servers, log *slog.Logger) *Live {
	l := &Live{dir: dir, client: client, servers: servers, log: log, parts: map[rollout.Topic]Part{}}
	l.current.Store(&version{id: id, replaced: make(chan struct{})})
	return l
}

// Current must not be modified. Before startup.DatastoreUp it is the disk's, which may be behind.
func (l *Live) Current() *Identity { return l.current.Load().id }

// Secrets returns the passwords that are valid now.
func (l *Live) Secrets() token.Secrets { return l.Current().Secrets }

// Token returns the full server token that is valid now.
func (l *Live) Token() token.Token {
	id := l.Current()
	return token.Token{CAHash: id.pin(), User: token.ServerUser, Password: id.Secrets.Server}
}

// TokenSerials tells which tokens are valid now from those that have been replaced.
func (l *Live) TokenSerials() join.TokenSerials {
	h := l.Current().history
	return join.TokenSerials{Server: h.ServerTokenSince, Agent: h.AgentTokenSince}
}

// Fetch reads the Identity from the datastore itself, with its revision.
func (l *Live) Fetch(ctx context.Context) (id *Identity, revision int64, err error) {
	revision, err = l.Update(ctx, func(stored *Identity) error {
		id = stored
		return nil
	})
	return id, revision, err
}

// Follow has part applied, and its progress reported under topic. Call it before Run.
func (l *Live) Follow(topic rollout.Topic, part Part) {
	l.parts[topic] = part
	l.servers.Report(topic, 0, nil)
}

// Update has change edit a copy of the stored Identity, and stores that; if another server was quicker,
// it begins again. It returns the revision to await, which is the present one if change did nothing.
func (l *Live) Update(ctx context.Context, change func(*Identity) error) (revision int64, err error) {
	return update(ctx, l.client, func(sealed []byte) (*Identity, error) { return l.Current().open(l.dir, sealed) }, change)
}

// Run follows the datastore until ctx ends.
func (l *Live) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for topic, part := range l.parts {
		running.Go(func() { l.feed(ctx, topic, part) })
	}
	stored, changed := mirror.New[json.RawMessage](l.client, Key, l.log), make(chan struct{}, 1)
	stored.OnChange(func(string) { background.Wake(changed) })
	running.Go(func() {
		if revision, err := stored.Load(ctx); err == nil {
			stored.Follow(ctx, revision)
		}
	})
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
		policy := retry.Policy{Pause: time.Second, MaxPause: 10 * time.Second, Log: l.log, Warning: "Cannot take over a change to the cluster's keys or tokens"}
		_ = retry.Do(ctx, policy, func() error { // it ends only with ctx
			err := l.adopt(stored.Cached(""))
			if err != nil {
				for topic := range l.parts {
					l.servers.Report(topic, 0, err)
				}
			}
			return err
		})
	}
}

func (l *Live) adopt(stored mirror.Entry[json.RawMessage]) error {
	if !stored.Exists() {
		return errGone
	}
	was := l.current.Load()
	id, err := was.id.open(l.dir, stored.Value)
	if err != nil {
		return err
	}
	if err := id.replaceOnDisk(l.dir); err != nil {
		return fmt.Errorf("store the changed keys or tokens: %w", err)
	}
	l.current.Store(&version{id: id, revision: stored.Revision, replaced: make(chan struct{})})
	close(was.replaced)
	return nil
}

func (l *Live) feed(ctx context.Context, topic rollout.Topic, part Part) {
	var reached int64
	for ctx.Err() == nil {
		v := l.current.Load()
		valid, cancel := context.WithCancel(ctx)
		go func() {
			defer cancel()
			select {
			case <-v.replaced:
			case <-valid.Done():
			}
		}()
		if v.revision != 0 {
			policy := retry.Policy{Pause: time.Second, Log: l.log.With("change", string(topic)), Warning: "Cannot apply a change to the cluster's keys or tokens"}
			_ = retry.Do(valid, policy, func() error { // it ends only with valid
				err := part.Apply(valid, v.id)
				if err == nil {
					reached = v.revision
				}
				if err == nil || valid.Err() == nil {
					l.servers.Report(topic, reached, err)
				}
				return err
			})
		}
		<-valid.Done()
	}
}
