package datastore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/etcdlease"
)

const (
	// ServersPrefix holds the addresses of each running server, under a lease.
	ServersPrefix = "/postern/servers/"
	// settingsPrefix holds each running server's settings, under a lease.
	settingsPrefix = "/postern/settings/"
	// lastSettingsKey holds those of the latest start, and so travels in snapshots.
	lastSettingsKey = "/postern/last-settings"
)

// checkSettings refuses to start if other servers run, and none of them with these
// settings. So a setting changes by stopping all servers; or for the mode, by
// reloading them one by one.
func (s *Store) checkSettings(ctx context.Context) error {
	ours := bootstrap.SettingsOf(s.live.Current())
	// Servers that stopped without a quorum left their records behind. Those get the time to expire.
	deadline := time.Now().Add(2 * etcdlease.TTL)
	return waitFor(ctx, s.log, "Waiting for servers with different settings to stop", func(ctx context.Context) error {
		resp, err := s.client.Get(ctx, settingsPrefix, clientv3.WithPrefix())
		if err != nil {
			return err
		}
		var conflict error
		for _, kv := range resp.Kvs {
			var theirs bootstrap.Settings
			name := strings.TrimPrefix(string(kv.Key), settingsPrefix)
			if name == s.name || json.Unmarshal(kv.Value, &theirs) != nil {
				continue
			}
			differences := ours.Differences(theirs, "on "+name)
			if differences == "" {
				conflict = nil
				break
			}
			conflict = fmt.Errorf("%s; all servers must agree, so give the same here, or stop them all to change it", differences)
		}
		switch {
		case conflict == nil:
			return s.recordSettings(ctx)
		case time.Now().After(deadline):
			return backoff.Permanent(conflict)
		}
		return conflict
	})
}

func (s *Store) recordSettings(ctx context.Context) error {
	ours := bootstrap.SettingsOf(s.live.Current())
	delete(ours, bootstrap.ModeKey)
	resp, err := s.client.Put(ctx, lastSettingsKey, encode(ours), clientv3.WithPrevKV())
	if errors.Is(err, rpctypes.ErrNoSpace) {
		return nil // a full etcd still serves reads, and the deletions that make room
	}
	if err != nil {
		return err
	}
	var last bootstrap.Settings
	if resp.PrevKv != nil && json.Unmarshal(resp.PrevKv.Value, &last) == nil {
		if differences := ours.Differences(last, "at the last start"); differences != "" {
			s.log.Warn("The cluster's network settings have changed; existing nodes, pods and Services keep their addresses", "changes", differences)
		}
	}
	return nil
}

// publishSettings keeps this server's record up to date until ctx ends.
func (s *Store) publishSettings(ctx context.Context) {
	changed := make(chan struct{}, 1)
	s.live.OnChange(func(*config.Config) { background.Wake(changed) })
	s.withSessions(ctx, func(ctx context.Context, session *concurrency.Session) {
		for {
			if _, err := s.client.Put(ctx, settingsPrefix+s.name, encode(bootstrap.SettingsOf(s.live.Current())), clientv3.WithLease(session.Lease())); err != nil {
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
		}
	})
}
