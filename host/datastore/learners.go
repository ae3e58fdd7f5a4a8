package datastore

import (
	"context"
	"crypto/tls"
	"net/url"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"

	"github.com/postern-project/postern/host/background"
)

const (
	// learnerSilence is how long a learner may fail to answer.
	learnerSilence = 15 * time.Second
	// learnerPatience is how long one that answers may take to catch up: time for 2 GiB at 20 Mbit/s.
	learnerPatience = 15 * time.Minute
)

// A learnerWatch is what the leader has seen of one learner.
type learnerWatch struct{ since, heard time.Time }

// verdict returns why the learner must go, or "".
func (w learnerWatch) verdict(now time.Time) string {
	switch {
	case now.Sub(w.heard) > learnerSilence:
		return "it does not answer"
	case now.Sub(w.since) > learnerPatience:
		return "it does not catch up"
	}
	return ""
}

// evictLearners has etcd's leader remove a stuck learner, which would block every later join.
func (m *member) evictLearners(ctx context.Context) {
	server := m.engine.Server
	watches := map[types.ID]learnerWatch{}
	for background.Pause(ctx, time.Second) {
		before := watches
		watches = map[types.ID]learnerWatch{}
		for _, learner := range server.Cluster().Members() {
			if !learner.IsLearner || server.Leader() != server.MemberID() {
				continue
			}
			watch, known := before[learner.ID]
			if !known {
				watch = learnerWatch{time.Now(), time.Now()}
			}
			if m.answers(ctx, learner.PeerURLs[0]) {
				watch.heard = time.Now()
			}
			watches[learner.ID] = watch
			if why := watch.verdict(time.Now()); why != "" {
				m.evict(ctx, learner.ID, why)
			}
		}
	}
}

func (m *member) evict(ctx context.Context, id types.ID, why string) {
	// The probe took time, in which it may have been promoted.
	learner := m.engine.Server.Cluster().Member(id)
	if learner == nil || !learner.IsLearner {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if _, err := m.engine.Server.RemoveMember(ctx, uint64(id)); err != nil {
		m.log.Warn("Cannot evict a stuck etcd learner; trying again", "url", learner.PeerURLs[0], "error", err)
		return
	}
	m.log.Warn("Evicted a stuck etcd learner", "url", learner.PeerURLs[0], "name", learner.Name, "why", why)
}

// answers reports whether a member of this cluster listens at peerURL. Unlike
// the client port, that one answers while a member is still receiving its data.
func (m *member) answers(ctx context.Context, peerURL string) bool {
	u, err := url.Parse(peerURL)
	if err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	conn, err := (&tls.Dialer{Config: leafTLS(m.certs.peer)}).DialContext(ctx, "tcp", u.Host)
	if err != nil {
		return false
	}
	_ = conn.Close()
	return true
}
