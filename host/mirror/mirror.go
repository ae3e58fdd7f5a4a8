// Package mirror keeps JSON records under one etcd prefix, with a copy in
// memory that still answers while etcd has no quorum.
package mirror

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	callTimeout = 5 * time.Second
	retryEvery  = 250 * time.Millisecond
)

// ErrChanged means that a record is no longer at the revision that was read.
var ErrChanged = errors.New("the record changed meanwhile")

// Entry is a record and the revision that wrote it. Revision is zero if there is no record.
type Entry[T any] struct {
	Value    T
	Revision int64
}

// Exists reports whether there is a record.
func (e Entry[T]) Exists() bool { return e.Revision != 0 }

// Map is the records under one prefix, by name.
type Map[T any] struct {
	client *clientv3.Client
	prefix string
	log    *slog.Logger

	mu        sync.RWMutex // guards the rest
	entries   map[string]Entry[T]
	listeners []func(name string)
}

// New returns a Map whose copy is empty until Load.
func New[T any](client *clientv3.Client, prefix string, log *slog.Logger) *Map[T] {
	return &Map[T]{client: client, prefix: prefix, log: log, entries: map[string]Entry[T]{}}
}

// OnChange has f called, one call at a time, after each change to the copy.
func (m *Map[T]) OnChange(f func(name string)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listeners = append(m.listeners, f)
}

// Cached reads the copy.
func (m *Map[T]) Cached(name string) Entry[T] {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.entries[name]
}

// Len counts the records in the copy.
func (m *Map[T]) Len() int {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return len(m.entries)
}

// Values returns the records in the copy, in name order.
func (m *Map[T]) Values() []T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	values := make([]T, 0, len(m.entries))
	for _, name := range slices.Sorted(maps.Keys(m.entries)) {
		values = append(values, m.entries[name].Value)
	}
	return values
}

// Fetch reads a record from etcd itself.
func (m *Map[T]) Fetch(ctx context.Context, name string) (Entry[T], error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := m.client.Get(ctx, m.prefix+name)
	if err != nil || len(response.Kvs) == 0 {
		return Entry[T]{}, err
	}
	return decode[T](response.Kvs[0])
}

// FetchAll reads every record from etcd itself, and the revision of that reading.
func (m *Map[T]) FetchAll(ctx context.Context) (map[string]Entry[T], int64, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := m.client.Get(ctx, m.prefix, clientv3.WithPrefix())
	if err != nil {
		return nil, 0, err
	}
	entries := make(map[string]Entry[T], len(response.Kvs))
	for _, kv := range response.Kvs {
		if entry, ok := m.readable(kv); ok {
			entries[m.name(kv)] = entry
		}
	}
	return entries, response.Header.Revision, nil
}

// Put writes a record whatever was there.
func (m *Map[T]) Put(ctx context.Context, name string, value T, options ...clientv3.OpOption) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return m.commit(ctx, clientv3.OpPut(m.prefix+name, string(text), options...))
}

// Swap writes a record if it is still at revision, which is zero for a new one.
func (m *Map[T]) Swap(ctx context.Context, name string, revision int64, value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return m.commit(ctx, clientv3.OpPut(m.prefix+name, string(text)), m.at(name, revision))
}

// Delete removes a record if it is still at revision.
func (m *Map[T]) Delete(ctx context.Context, name string, revision int64) error {
	return m.commit(ctx, clientv3.OpDelete(m.prefix+name), m.at(name, revision))
}

func (m *Map[T]) at(name string, revision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(m.prefix+name), "=", revision)
}

func (m *Map[T]) commit(ctx context.Context, op clientv3.Op, conditions ...clientv3.Cmp) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := m.client.Txn(ctx).If(conditions...).Then(op).Commit()
	if err == nil && !response.Succeeded {
		return ErrChanged
	}
	return err
}

func (m *Map[T]) name(kv *mvccpb.KeyValue) string {
	return strings.TrimPrefix(string(kv.Key), m.prefix)
}

// readable lets one damaged record stand aside, so that it does not hide the rest.
func (m *Map[T]) readable(kv *mvccpb.KeyValue) (Entry[T], bool) {
	entry, err := decode[T](kv)
	if err != nil {
		m.log.Error("Ignoring a record in the datastore", "error", err)
	}
	return entry, err == nil
}

func decode[T any](kv *mvccpb.KeyValue) (Entry[T], error) {
	entry := Entry[T]{Revision: kv.ModRevision}
	if err := json.Unmarshal(kv.Value, &entry.Value); err != nil {
		return Entry[T]{}, fmt.Errorf("record %q is damaged: %w", kv.Key, err)
	}
	return entry, nil
}
