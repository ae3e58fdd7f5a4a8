package mirror

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
)

// Attach fills the copy at start, and keeps it current until stop.
func (m *Map[T]) Attach(lc fx.Lifecycle) {
	var revision int64
	lc.Append(fx.StartHook(func(ctx context.Context) (err error) {
		revision, err = m.Load(ctx)
		return err
	}))
	lc.Append(background.Hook(func(ctx context.Context) { m.Follow(ctx, revision) }))
}

// Load fills the copy. It waits for etcd until ctx ends, and returns the revision to Follow from.
func (m *Map[T]) Load(ctx context.Context) (int64, error) {
	return retry.Until(ctx, retry.Policy{Pause: retryEvery}, func() (int64, error) {
		entries, revision, err := m.FetchAll(ctx)
		if err == nil {
			m.replace(entries)
		}
		return revision, err
	})
}

// Follow keeps the copy current from revision on, until ctx ends.
func (m *Map[T]) Follow(ctx context.Context, revision int64) {
	for err := error(nil); err == nil; revision, err = m.Load(ctx) {
		m.watch(ctx, revision)
	}
}

// watch returns when the watch breaks, as it does after a compaction or without a leader.
func (m *Map[T]) watch(ctx context.Context, revision int64) {
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for response := range m.client.Watch(ctx, m.prefix, clientv3.WithPrefix(), clientv3.WithRev(revision+1)) {
		if response.Err() != nil {
			return
		}
		for _, event := range response.Events {
			var entry Entry[T]
			if event.Type == clientv3.EventTypePut {
				entry, _ = m.readable(event.Kv)
			}
			m.set(m.name(event.Kv), entry)
		}
	}
}

func (m *Map[T]) replace(entries map[string]Entry[T]) {
	m.mu.RLock()
	for name := range m.entries {
		if _, kept := entries[name]; !kept {
			entries[name] = Entry[T]{}
		}
	}
	m.mu.RUnlock()
	for name, entry := range entries {
		m.set(name, entry)
	}
}

func (m *Map[T]) set(name string, entry Entry[T]) {
	m.mu.Lock()
	changed, listeners := m.entries[name].Revision != entry.Revision, m.listeners
	if entry.Exists() {
		m.entries[name] = entry
	} else {
		delete(m.entries, name)
	}
	m.mu.Unlock()
	if changed {
		for _, f := range listeners {
			f(name)
		}
	}
}
