package datastore

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

const probeEvery = 3 * time.Second

// member is this server's member of the embedded etcd cluster.
type member struct {
	config *embed.Config
	dir    datadir.Dir
	certs  certificates
	client *clientv3.Client
	log    *slog.Logger

	instance atomic.Pointer[instance] // set by start, and by each restart
	state    state                    // as on disk; used by start, then by supervise alone
	trusted  [2]*x509.CertPool        // what the instance trusts; used as state is
	// reloads takes a channel that is closed once the instance trusts the present CAs.
	reloads chan chan<- struct{}
	// lastProbe is the latest result of probeMembers, and nil until the member has started.
	lastProbe atomic.Pointer[[]Member]
	// database is held for reading by a snapshot. A defragmentation that met one would stall every request until it ended.
	database sync.RWMutex
	// removing makes the quorum check and the removal one step.
	removing sync.Mutex
}

func newMember(cfg *config.Config, p Params) (m *member, err error) {
	m = &member{dir: p.Dir, log: p.Log, reloads: make(chan chan<- struct{})}
	var warnings []string
	if m.config, warnings, err = memberConfig(cfg, p.Dir, p.Node); err != nil {
		return nil, err
	}
	for _, warning := range warnings {
		m.log.Warn(warning)
	}
	if err := bypassProxy(); err != nil {
		return nil, err
	}
	if m.state, err = readState(p.Dir.Etcd()); err != nil {
		return nil, err
	}
	if m.state.Disabled != "" {
		return nil, errors.New(m.state.Disabled)
	}
	if was := m.state.PeerURL; was != "" && was != m.peerURL() && HasData(p.Dir.Etcd()) {
		return nil, fmt.Errorf("this server's address has changed: its etcd member is %s, but it would now be %s; set node-ip to the former address, "+
			"or run postern server --cluster-reset, which keeps the data and makes this server a cluster of one; if other servers still run, "+
			"rather run postern member remove %s on one, delete %s here and rejoin", was, m.peerURL(), p.Node.Name, p.Dir.Etcd())
	}
	if m.certs, err = secure(m.config, p.Keeper, p.Authorities); err != nil {
		return nil, err
	}
	m.client, err = m.dial(localEndpoint(m.config))
	return m, err
}

func (m *member) peerURL() string { return m.config.AdvertisePeerUrls[0].String() }

func (m *member) dial(endpoints ...string) (*clientv3.Client, error) {
	return newClient(endpoints, leafTLS(m.certs.client))
}

// save writes the state if change makes a difference.
func (m *member) save(change func(*state)) error {
	next := m.state
	if change(&next); reflect.DeepEqual(next, m.state) {
		return nil
	}
	if err := next.write(m.dir.Etcd()); err != nil {
		return err
	}
	m.state = next
	return nil
}

// start returns once the member votes in a cluster that has a quorum. Offer is nil unless it has yet to join.
func (m *member) start(ctx context.Context, offer *bootstrap.Offer) error {
	if offer != nil {
		if err := m.join(ctx, offer.Endpoints); err != nil {
			return err
		}
	} else if err := m.checkGeneration(ctx); err != nil {
		return err
	}
	err := m.run(ctx)
	if errors.Is(err, errRemoved) && m.state.Joining {
		err = m.joinAgain(ctx)
	}
	if err != nil {
		return m.addAdvice(ctx, err)
	}
	m.lastProbe.Store(new(m.probeMembers(ctx)))
	m.log.Info("Managed etcd is ready", "member", m.config.Name, "members", len(*m.lastProbe.Load()))
	return nil
}

func (m *member) run(ctx context.Context) error {
	err := m.save(func(st *state) { st.PeerURL = m.peerURL() })
	if err != nil {
		return err
	}
	m.trusted = m.certs.roots()
	started, err := startInstance(ctx, *m.config, m.log)
	if err != nil {
		return err
	}
	m.instance.Store(started)
	ctx, cancel := endingWith(ctx, m.instance.Load().alive)
	defer cancel()
	err = m.instance.Load().awaitReady(ctx, func() error {
		// A learner that has received nothing yet knows no peer that could tell it of its eviction.
		if m.state.Joining && m.confirmRemoval(ctx) {
			return errRemoved
		}
		if m.state.Joining {
			m.log.Warn("Waiting for the cluster's data; the other servers must be able to reach this one", "url", m.peerURL())
		} else {
			m.log.Warn("Waiting for a quorum of etcd: "+m.quorumAdvice(), "peers", m.state.Peers)
		}
		return m.checkGeneration(ctx)
	})
	if err == nil && m.instance.Load().Server.IsLearner() {
		err = m.promote(ctx)
	}
	if err != nil {
		return err
	}
	// A member that is out of space refuses the writes that a start needs.
	m.maintain(ctx)
	var generation Generation
	err = waitFor(ctx, m.log, "Waiting for a quorum of etcd: "+m.quorumAdvice(), func(ctx context.Context) (err error) {
		generation, err = ensureGeneration(ctx, m.client, m.instance.Load().Server.Cluster().ID().String(), m.config.Name, m.state.Generation)
		return unlessTransient(err)
	})
	if err != nil {
		return err
	}
	if err := m.save(func(st *state) { st.Joining, st.Generation = false, generation }); err != nil {
		return err
	}
	return m.rememberPeers()
}

// superviseInstance probes and maintains etcd. It returns a request for which etcd must restart, or else what supervise does.
func (m *member) superviseInstance(ctx context.Context) (chan<- struct{}, error) {
	ctx, cancel := endingWith(ctx, m.instance.Load().alive)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer cancel()
	tasks.Go(func() { m.evictLearners(ctx) })
	tasks.Go(func() {
		for background.Pause(ctx, maintainEvery) {
			m.maintain(ctx)
		}
	})
	for {
		select {
		case <-ctx.Done():
			return nil, m.addAdvice(ctx, context.Cause(ctx))
		case done := <-m.reloads:
			if now := m.certs.roots(); !slices.EqualFunc(now[:], m.trusted[:], (*x509.CertPool).Equal) {
				return done, nil
			}
			close(done)
		case <-time.After(probeEvery):
		}
		m.lastProbe.Store(new(m.probeMembers(ctx)))
		for _, other := range *m.lastProbe.Load() {
			if other.generation.supersedes(m.state.Generation) {
				return nil, m.disable(m.superseded(other.generation))
			}
		}
		if err := m.rememberPeers(); err != nil {
			m.log.Warn("Cannot record the other etcd members", "error", err)
		}
	}
}

func (m *member) rememberPeers() error {
	var peers []string
	for _, other := range m.instance.Load().Server.Cluster().Members() {
		if other.ID != m.instance.Load().Server.MemberID() {
			peers = append(peers, other.ClientURLs...)
		}
	}
	slices.Sort(peers)
	return m.save(func(st *state) { st.Peers = peers })
}

// confirmRemoval is needed because etcd also takes itself for removed when it
// reaches a new member at the address of one that it still knows.
func (m *member) confirmRemoval(ctx context.Context) bool {
	if m.instance.Load() == nil {
		return false
	}
	server := m.instance.Load().Server
	if server.IsIDRemoved(uint64(server.MemberID())) {
		return true
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	remote, err := m.dial(m.state.Peers...)
	if err != nil {
		return false
	}
	defer remote.Close()
	list, err := remote.MemberList(ctx)
	return err == nil && list.Header.ClusterId == uint64(server.Cluster().ID()) &&
		!slices.ContainsFunc(list.Members, func(other *pb.Member) bool { return other.ID == uint64(server.MemberID()) })
}

// disable keeps this data from serving again, even at a time when no peer is there to object.
func (m *member) disable(why error) error {
	return errors.Join(why, m.save(func(st *state) { st.Disabled = why.Error() }))
}
