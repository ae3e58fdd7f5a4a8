// Package rollout lets one command change every server. The command writes the wanted
// state to etcd; each server follows that, and reports here how far it has got.
package rollout

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/etcdlease"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/mirror"
)

// A Topic is one kind of change. Its text is in messages: "server b is too old for TOPIC".
type Topic string

// The topics of this release.
const (
	Revocation    Topic = "revoking nodes"
	LimitedTokens Topic = "tokens with --uses or --node-name"
)

// A Member is a server that belongs to the cluster, running or not.
type Member struct {
	Name string
	Up   bool
}

// A Cluster knows its servers, of any release.
type Cluster interface {
	Members(context.Context) ([]Member, error)
}

// progress is one server's word on one topic.
type progress struct {
	// Revision is that of the newest wanted state that is in force there.
	Revision int64 `json:"revision"`
	// Problem says why it cannot go further.
	Problem string `json:"problem,omitempty"`
}

type report map[Topic]progress

// Servers holds this server's report, and reads the others'.
type Servers struct {
	self    string
	client  *clientv3.Client
	cluster Cluster
	reports *mirror.Map[report]
	changed chan struct{}

	mu  sync.Mutex // guards own
	own report
}

// New returns Servers that report nothing until Run.
func New(self string, client *clientv3.Client, cluster Cluster, log *slog.Logger) *Servers {
	return &Servers{
		self: self, client: client, cluster: cluster, own: report{}, changed: make(chan struct{}, 1),
		reports: mirror.New[report](client, "/postern/rollout/", log),
	}
}

// Report says that this server knows the topic and has reached revision, and what keeps it
// from more, which may be nil. Call it from a constructor or a start step too, with revision 0.
func (s *Servers) Report(topic Topic, revision int64, problem error) {
	now := progress{Revision: revision}
	if problem != nil {
		now.Problem = problem.Error()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if was, known := s.own[topic]; !known || was != now {
		s.own[topic] = now
		background.Wake(s.changed)
	}
}

// Run publishes the report under a lease until ctx ends.
func (s *Servers) Run(ctx context.Context) {
	// The datastore's own checks say why etcd does not answer.
	_ = retry.Do(ctx, retry.Policy{Pause: time.Second}, func() error { return s.publish(ctx) })
}

func (s *Servers) publish(ctx context.Context) error {
	lease, err := etcdlease.Hold(ctx, s.client)
	if err != nil {
		return err
	}
	defer lease.Close()
	background.Wake(s.changed)
	for err == nil {
		select {
		case <-lease.Done():
			return etcdlease.ErrLost
		case <-s.changed:
			s.mu.Lock()
			own := maps.Clone(s.own)
			s.mu.Unlock()
			err = s.reports.Put(ctx, s.self, own, clientv3.WithLease(lease.Lease()))
		}
	}
	return err
}

// Members lists the servers.
func (s *Servers) Members(ctx context.Context) ([]Member, error) { return s.cluster.Members(ctx) }

// Require returns nil if every server is up and can take a change. Otherwise it names those that are not.
func (s *Servers) Require(ctx context.Context, topic Topic) error {
	if err := s.check(ctx, topic, func(p progress) bool { return p.Problem == "" }); err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	return nil
}

// Await returns once every server has reached revision. After limit it names those that have not.
func (s *Servers) Await(ctx context.Context, topic Topic, revision int64, limit time.Duration) error {
	waiting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var last error
	if retry.Do(waiting, retry.Policy{Pause: 200 * time.Millisecond}, func() error {
		last = s.check(ctx, topic, func(p progress) bool { return p.Revision >= revision })
		return last
	}) == nil {
		return nil
	}
	return last
}

func (s *Servers) check(ctx context.Context, topic Topic, good func(progress) bool) error {
	members, err := s.cluster.Members(ctx)
	if err != nil {
		return err
	}
	reports, _, err := s.reports.FetchAll(ctx)
	if err != nil {
		// Without a quorum, the members that are down are the cause.
		return errors.Join(judge(members, nil, topic, nil), fmt.Errorf("cannot read the datastore: %w", err))
	}
	return judge(members, reports, topic, good)
}

// judge names only the members that are down if good is nil.
func judge(members []Member, reports map[string]mirror.Entry[report], topic Topic, good func(progress) bool) (err error) {
	for _, member := range members {
		switch p, known := reports[member.Name].Value[topic]; {
		case !member.Up:
			err = errors.Join(err, fmt.Errorf("server %s is down; start it, or remove it with: postern member remove %[1]s", member.Name))
		case good == nil || known && good(p):
		case !known:
			err = errors.Join(err, fmt.Errorf("server %s is too old for %s, or is still starting; upgrade it", member.Name, topic))
		case p.Problem != "":
			err = errors.Join(err, fmt.Errorf("server %s: %s", member.Name, p.Problem))
		default:
			err = errors.Join(err, fmt.Errorf("server %s has not applied the change yet; see its log", member.Name))
		}
	}
	return err
}
