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
	// learnerAnswerTimeout is how long a learner may fail to answer.
	learnerAnswerTimeout = 15 * time.Second
	// learnerCatchUpTimeout is how long one that answers may take to catch up: time for 2 GiB at 20 Mbit/s.
	learnerCatchUpTimeout = 15 * time.Minute
)

// A learnerProgress is what the leader has seen of one learner.
type learnerProgress struct{ since, heard time.Time }

// evictionReason returns why the learner must go, or "".
func (w learnerProgress) evictionReason(now time.Time) string {
	switch {
	case now.Sub(w.heard) > learnerAnswerTimeout:
		return "it does not answer"
	case now.Sub(w.since) > learnerCatchUpTimeout:
		return "it does not catch up"
	}
	return ""
}

// evictLearners has etcd's leader remove a stuck learner, which would block every later join.
func (m *member) evictLearners(ctx context.Context) {
	server := m.instance.Load().Server
	learners := map[types.ID]learnerProgress{}
	for background.Pause(ctx, time.Second) {
		before := learners
		learners = map[types.ID]learnerProgress{}
		for _, learner := range server.Cluster().Members() {
			if !learner.IsLearner || server.Leader() != server.MemberID() {
				continue
			}
			progress, known := before[learner.ID]
			if !known {
				progress = learnerProgress{time.Now(), time.Now()}
			}
			if m.answers(ctx, learner.PeerURLs[0]) {
				progress.heard = time.Now()
			}
			learners[learner.ID] = progress
			if why := progress.evictionReason(time.Now()); why != "" {
				m.evict(ctx, learner.ID, why)
			}
		}
	}
}

func (m *member) evict(ctx context.Context, id types.ID, why string) {
	// The probe took time, in which it may have been promoted.
	learner := m.instance.Load().Server.Cluster().Member(id)
	if learner == nil || !learner.IsLearner {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if _, err := m.instance.Load().Server.RemoveMember(ctx, uint64(id)); err != nil {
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
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}
