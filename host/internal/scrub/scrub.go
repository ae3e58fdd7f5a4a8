// Package scrub removes overwritten values from the database of every server, and so from new
// snapshots. Compaction alone leaves them in free pages, and defragmentation alone in the history.
package scrub

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/mirror"
)

const (
	topic rollout.Topic = "removing overwritten values"
	// limit allows for the largest database on each of seven servers in turn.
	limit = 10 * time.Minute
)

// A Member is this server's part of the datastore.
type Member interface {
	// Scrub drops what was overwritten before revision.
	Scrub(ctx context.Context, revision int64) error
	Embedded() bool
}

// Module provides the *Scrubber. It needs a Member.
var Module = fx.Module("scrub", fx.Provide(func(lc fx.Lifecycle, client *clientv3.Client, servers *rollout.Servers, member Member, log *slog.Logger) *Scrubber {
	s := New(client, servers, member, log)
	startup.Add(lc, startup.Step{Name: "scrub requests", Needs: startup.DatastoreUp}).Append(background.Hook(s.Run))
	return s
}))

// A Scrubber asks every server to scrub, and does so here when any asks.
type Scrubber struct {
	client  *clientv3.Client
	servers *rollout.Servers
	member  Member
	log     *slog.Logger
	// request has one record, whose revision is the one to scrub up to.
	request *mirror.Map[struct{}]
}

// New returns a Scrubber that does nothing here until Run.
func New(client *clientv3.Client, servers *rollout.Servers, member Member, log *slog.Logger) *Scrubber {
	servers.Report(topic, 0, nil)
	return &Scrubber{client, servers, member, log, mirror.New[struct{}](client, "/postern/scrub", log)}
}

// Announcement says what All is about to do, and what it leaves to the operator.
func (s *Scrubber) Announcement() string {
	if s.member.Embedded() {
		return "Compacting and defragmenting etcd on every server"
	}
	return "Compacting etcd; its free pages keep the old values until you run etcdctl defrag on each member"
}

// All returns once no server's database holds a value that was overwritten before the call.
func (s *Scrubber) All(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, limit+time.Minute)
	defer cancel()
	// The lease keeps the request of a command that was killed from costing every later start a scrub.
	lease, err := s.client.Grant(ctx, int64(limit.Seconds()))
	if err == nil {
		err = s.request.Put(ctx, "", struct{}{}, clientv3.WithLease(lease.ID))
	}
	if err != nil {
		return fmt.Errorf("write to the datastore: %w", err)
	}
	// Any revision from the write on will do, so long as it is that of a request.
	request, err := s.request.Fetch(ctx, "")
	if err == nil {
		err = s.servers.Await(ctx, topic, request.Revision, limit)
	}
	if err == nil {
		_, _ = s.client.Revoke(ctx, lease.ID) // or else it expires
	}
	return err
}

// Run serves the requests until ctx ends.
func (s *Scrubber) Run(ctx context.Context) {
	asked := make(chan struct{}, 1)
	s.request.OnChange(func(string) { background.Wake(asked) })
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() {
		if revision, err := s.request.Load(ctx); err == nil {
			s.request.Follow(ctx, revision)
		}
	})
	var done int64
	for {
		select {
		case <-ctx.Done():
			return
		case <-asked:
		}
		policy := retry.Policy{Pause: time.Second, MaxPause: 10 * time.Second, Log: s.log, Warning: "Cannot remove overwritten values from etcd"}
		_ = retry.Do(ctx, policy, func() (err error) { // it ends only with ctx
			if wanted := s.request.Cached("").Revision; wanted > done {
				if err = s.member.Scrub(ctx, wanted); err == nil {
					done = wanted
				}
			}
			s.servers.Report(topic, done, err)
			return err
		})
	}
}
