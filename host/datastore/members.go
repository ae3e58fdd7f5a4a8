package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/cenkalti/backoff/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"google.golang.org/grpc/status"
)

var (
	// ErrExternal is the answer to what only an embedded etcd can do.
	ErrExternal = errors.New("this server uses an external etcd (datastore-endpoint); manage its members and snapshots with etcd's own tools")
	// ErrNoMember means that no member has the given name or ID.
	ErrNoMember = errors.New("no such etcd member")
	// ErrQuorum means that a removal was refused to keep the cluster alive.
	ErrQuorum = errors.New("the cluster would lose its quorum")

	errStarting = errors.New("etcd has not started yet; see the server's log")
)

// Role is a member's part in the cluster.
type Role string

// A learner receives the data but has no vote yet.
const (
	RoleLeader  Role = "leader"
	RoleVoter   Role = "voter"
	RoleLearner Role = "learner"
)

// Member is one member of the embedded etcd, as this server sees it.
type Member struct {
	ID      string `json:"id"`
	Name    string `json:"name"` // the server's node name; empty until it has started
	Role    Role   `json:"role"`
	PeerURL string `json:"peerURL"`
	Self    bool   `json:"self"`
	Healthy bool   `json:"healthy"`
	Problem string `json:"problem,omitempty"`
	// The rest is zero if the member does not answer.
	Version    string `json:"version,omitempty"`
	DBSize     int64  `json:"dbSize"`
	DBInUse    int64  `json:"dbSizeInUse"`
	Revision   int64  `json:"revision"`
	id         types.ID
	following  bool // it answers, in this cluster, and knows a leader
	generation Generation
}

// started returns the embedded member once it is safe to use from any goroutine.
func (s *Store) started() (*member, error) {
	if s.member == nil {
		return nil, ErrExternal
	}
	if s.member.lastProbe.Load() == nil {
		return nil, errStarting
	}
	return s.member, nil
}

// Members asks each member how it is. It needs no quorum.
func (s *Store) Members(ctx context.Context) ([]Member, error) {
	m, err := s.started()
	if err != nil {
		return nil, err
	}
	return m.probeMembers(ctx), nil
}

func (m *member) probeMembers(ctx context.Context) []Member {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	server := m.instance.Load().Server
	known := server.Cluster().Members()
	members := make([]Member, len(known))
	var probes sync.WaitGroup
	for i, k := range known {
		member := &members[i]
		*member = Member{ID: k.ID.String(), Name: k.Name, Role: RoleVoter, PeerURL: k.PeerURLs[0], Self: k.ID == server.MemberID(), id: k.ID}
		if k.IsLearner {
			member.Role = RoleLearner
		} else if k.ID == server.Leader() {
			member.Role = RoleLeader
		}
		probes.Go(func() {
			if err := m.probe(ctx, member, k.ClientURLs); err != nil {
				member.Problem = status.Convert(err).Message()
			}
			member.Healthy = member.Problem == ""
		})
	}
	probes.Wait()
	slices.SortFunc(members, func(a, b Member) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	return members
}

func (m *member) probe(ctx context.Context, member *Member, endpoints []string) (err error) {
	client := m.client
	if !member.Self {
		if len(endpoints) == 0 {
			return errors.New("has not started yet")
		}
		if client, err = m.dial(endpoints...); err != nil {
			return err
		}
		defer client.Close()
	}
	resp, err := pb.NewMaintenanceClient(client.ActiveConnection()).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		return fmt.Errorf("does not answer: %s", status.Convert(err).Message())
	}
	if resp.Header.MemberId != uint64(member.id) || resp.Header.ClusterId != uint64(m.instance.Load().Server.Cluster().ID()) {
		member.generation, _ = readGeneration(ctx, client) // if this fails, the next probe asks again
		return errors.New("another etcd member answers at its address")
	}
	member.Version, member.DBSize, member.DBInUse, member.Revision = resp.Version, resp.DbSize, resp.DbSizeInUse, resp.Header.Revision
	member.following = resp.Leader != 0
	member.Problem = strings.Join(resp.Errors, "; ")
	return nil
}

// Remove takes the member with the given name or ID out of the cluster, unless the rest would have no quorum.
func (s *Store) Remove(ctx context.Context, nameOrID string) (Member, error) {
	m, err := s.started()
	if err != nil {
		return Member{}, err
	}
	m.removing.Lock()
	defer m.removing.Unlock()
	ctx, cancel := context.WithTimeout(ctx, slowRequest)
	defer cancel()
	var target Member
	// etcd refuses for five seconds after any peer has connected.
	err = waitFor(ctx, m.log, "Waiting to remove an etcd member", func(ctx context.Context) error {
		chosen, err := chooseRemoval(m.probeMembers(ctx), nameOrID)
		if errors.Is(err, ErrNoMember) && target.ID != "" {
			return nil // an attempt that timed out went through after all
		}
		if err != nil {
			return backoff.Permanent(err)
		}
		if target = chosen; target.Self {
			_ = m.instance.Load().Server.TryTransferLeadershipOnShutdown() // it only spares the others an election
		}
		_, err = m.client.MemberRemove(ctx, uint64(target.id))
		if errors.Is(err, rpctypes.ErrMemberNotFound) {
			return nil
		}
		return unlessTransient(err)
	})
	if err == nil {
		m.log.Info("Removed an etcd member", "name", target.Name, "id", target.ID)
	}
	return target, err
}

func chooseRemoval(members []Member, nameOrID string) (Member, error) {
	i := slices.IndexFunc(members, func(m Member) bool { return m.ID == nameOrID || m.Name == nameOrID && m.Name != "" })
	if i < 0 {
		return Member{}, fmt.Errorf("%w: %.80q; postern member ls lists them", ErrNoMember, nameOrID)
	}
	target := members[i]
	if target.Role == RoleLearner {
		return target, nil
	}
	var up, down []string
	for _, other := range members {
		switch {
		case other.ID == target.ID || other.Role == RoleLearner:
		case other.following:
			up = append(up, other.Name)
		default:
			down = append(down, other.Name)
		}
	}
	switch {
	case len(up)+len(down) == 0:
		return target, fmt.Errorf("%s is not removed: %w, since it is the only voting member", target.Name, ErrQuorum)
	case len(up) <= len(down):
		return target, fmt.Errorf("%s is not removed: %w, with %s down or without a leader; bring that back or remove it first, "+
			"or if the quorum is lost for good, run postern server --cluster-reset", target.Name, ErrQuorum, strings.Join(down, ", "))
	}
	return target, nil
}
