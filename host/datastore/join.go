package datastore

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cenkalti/backoff/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/postern-project/postern/host/atomicfile"
)

const joinLock = "/postern/joining"

// join adds this member to the cluster at endpoints as a learner. A learner
// has no vote, so a join that fails cannot cost the cluster its quorum.
func (m *member) join(ctx context.Context, endpoints []string) error {
	remote, err := m.dial(endpoints...)
	if err != nil {
		return err
	}
	defer remote.Close()
	var members []*pb.Member
	err = waitFor(ctx, m.log, "Waiting to join etcd at "+strings.Join(endpoints, ", "), func(ctx context.Context) error {
		generation, err := readGeneration(ctx, remote)
		if err != nil {
			return fmt.Errorf("ports %d and %d must be open between servers: %w", clientPort, peerPort, err)
		}
		err = m.save(func(st *state) {
			*st = state{PeerURL: m.peerURL(), Joining: true, Generation: generation, Peers: endpoints}
		})
		if err != nil {
			return backoff.Permanent(err)
		}
		members, err = m.addLearner(ctx, remote)
		return err
	})
	if err != nil {
		return err
	}
	var initial []string
	for _, member := range members {
		name := member.Name
		if slices.Contains(member.PeerURLs, m.peerURL()) {
			name = m.config.Name
		} else if name == "" {
			name = fmt.Sprintf("%x", member.ID)
		}
		for _, u := range member.PeerURLs {
			initial = append(initial, name+"="+u)
		}
	}
	m.config.ClusterState, m.config.InitialCluster = embed.ClusterStateFlagExisting, strings.Join(initial, ",")
	m.log.Info("Joined etcd as a learner", "url", m.peerURL())
	return nil
}

// addLearner never proposes what etcd would reject: a member that replays such
// a proposal from its log goes on dialling a peer that never existed.
func (m *member) addLearner(ctx context.Context, remote *clientv3.Client) ([]*pb.Member, error) {
	errBusy := errors.New("another server is joining, and only one can join at a time")
	unlock, err := tryLock(ctx, remote, joinLock)
	if errors.Is(err, concurrency.ErrLocked) {
		return nil, errBusy
	}
	if err != nil {
		return nil, fmt.Errorf("the cluster takes no writes (%w); if this lasts, %s", err, lostQuorumAdvice)
	}
	defer unlock()
	list, err := remote.MemberList(ctx)
	if err != nil {
		return nil, err
	}
	for _, other := range list.Members {
		if err := m.removeFormerSelf(ctx, remote, other); err != nil {
			return nil, err
		}
	}
	if slices.ContainsFunc(list.Members, func(other *pb.Member) bool { return other.IsLearner && !slices.Contains(other.PeerURLs, m.peerURL()) }) {
		return nil, errBusy
	}
	added, err := remote.MemberAddAsLearner(ctx, []string{m.peerURL()})
	if err != nil {
		return nil, err
	}
	return added.Members, nil
}

// removeFormerSelf removes other if it is this server's former self. A member that has
// lost its data must not come back under its old ID: it may have promised votes.
func (m *member) removeFormerSelf(ctx context.Context, remote *clientv3.Client, other *pb.Member) error {
	if !slices.Contains(other.PeerURLs, m.peerURL()) {
		if other.Name == m.config.Name {
			return backoff.Permanent(fmt.Errorf("a server named %s is already a member, at %s; give this one another node-name, "+
				"or if it replaces that one, first run postern member remove %[1]s on a running server", other.Name, strings.Join(other.PeerURLs, ", ")))
		}
		return nil
	}
	if m.answers(ctx, m.peerURL()) {
		return backoff.Permanent(fmt.Errorf("a running member (%s) already has the address %s; give this server its own with node-ip", other.Name, m.peerURL()))
	}
	if _, err := remote.MemberRemove(ctx, other.ID); err != nil {
		return fmt.Errorf("remove the former member at this address: %w", err)
	}
	m.log.Info("Removed the former etcd member at this address", "name", other.Name)
	return nil
}

// joinAgain starts over after an eviction. A learner holds nothing that the voters lack, but it may have been one of them by then.
func (m *member) joinAgain(ctx context.Context) error {
	if m.instance.Load() != nil {
		if err := m.instance.Load().close(ctx); err != nil {
			return err
		}
	}
	old, _ := OldDir(m.dir)
	if err := os.Rename(m.dir.Etcd(), old); err != nil {
		return err
	}
	m.log.Warn("This server was evicted from etcd during its last attempt to join; joining again", "kept", old)
	peers := m.state.Peers
	m.instance.Store(nil)
	m.state = state{}
	if err := errors.Join(atomicfile.SyncDir(m.dir.DB()), m.join(ctx, peers)); err != nil {
		return err
	}
	return m.run(ctx)
}

// promote asks for a vote. The leader grants it once this member has caught up.
func (m *member) promote(ctx context.Context) error {
	server := m.instance.Load().Server
	err := waitFor(ctx, m.log, "Waiting to catch up with the etcd leader", func(ctx context.Context) error {
		if !server.IsLearner() {
			return nil
		}
		remote, err := m.dial(m.voterEndpoints()...)
		if err != nil {
			return err
		}
		defer remote.Close()
		if _, err := remote.MemberPromote(ctx, uint64(server.MemberID())); err != nil {
			return err
		}
		return errors.New("the promotion has not reached this member yet")
	})
	if err == nil {
		m.log.Info("Promoted to a voting member of etcd")
	}
	return err
}

func (m *member) voterEndpoints() []string {
	var endpoints []string
	for _, voter := range m.instance.Load().Server.Cluster().Members() {
		if !voter.IsLearner {
			endpoints = append(endpoints, voter.ClientURLs...)
		}
	}
	return endpoints
}
