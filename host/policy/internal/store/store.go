// Package store keeps installed modules, and their former versions, in etcd.
//
// A module is larger than one etcd value, so it is written in chunks, and only
// then named by its history, in one write. A change that is cut short leaves
// chunks that nothing names, which the next change removes.
package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/postern-project/postern/host/internal/etcdlease"
	"github.com/postern-project/postern/host/mirror"
)

// The keys are a stored format.
const (
	historyPrefix = "/postern/policies/"
	chunkPrefix   = "/postern/policy-chunks/" // then ID/NUMBER
	lockPrefix    = "/postern/policy-lock"
)

const (
	chunkSize = 256 << 10
	// KeptVersions is the length of a history.
	KeptVersions = 10
	maxModules   = 64
	// maxBytes keeps policies far from etcd's quota, at which the cluster stops taking writes.
	maxBytes = 256 << 20

	callTimeout = 10 * time.Second
)

// ErrDamaged means that reading again will not help.
var ErrDamaged = errors.New("its copy in the datastore is damaged; install it again")

// Version is one step in a module's history.
type Version struct {
	Number int       `json:"number"`
	Time   time.Time `json:"time"`
	Server string    `json:"server"` // where the command ran
	// Removed marks a removal, which has none of the fields below.
	Removed    bool   `json:"removed,omitempty"`
	RollbackTo int    `json:"rollbackTo,omitempty"`
	SHA256     string `json:"sha256,omitempty"`
	From       string `json:"from,omitempty"`
	// Options are for display: a hash stands for the settings, which may hold secrets.
	Options map[string]string `json:"options,omitempty"`
	// ID is the SHA-256 of the stored bytes, and StoredBytes their count.
	ID          string `json:"id,omitempty"`
	StoredBytes int    `json:"storedBytes,omitempty"`
}

// History is a module's versions, oldest first.
type History struct {
	Name     string    `json:"name"`
	Versions []Version `json:"versions"`
}

// Last returns the version in force. A module that was never installed counts as removed.
func (h History) Last() Version {
	if len(h.Versions) == 0 {
		return Version{Removed: true}
	}
	return h.Versions[len(h.Versions)-1]
}

// Store is the installed modules of a cluster.
type Store struct {
	// Histories is for reading; change it through [Store.Change].
	Histories *mirror.Map[History]
	client    *clientv3.Client
	log       *slog.Logger
	maxBytes  int
}

// New does not use the client yet.
func New(client *clientv3.Client, log *slog.Logger) *Store {
	return &Store{mirror.New[History](client, historyPrefix, log), client, log, maxBytes}
}

// ID names stored bytes.
func ID(stored []byte) string { return digest.FromBytes(stored).Encoded() }

// Read returns the stored bytes of a version.
func (s *Store) Read(ctx context.Context, v Version) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := s.client.Get(ctx, chunkPrefix+v.ID+"/", clientv3.WithPrefix())
	if err != nil {
		return nil, unavailable(err)
	}
	var stored []byte
	for _, kv := range response.Kvs {
		stored = append(stored, kv.Value...)
	}
	if ID(stored) != v.ID {
		return nil, ErrDamaged
	}
	return stored, nil
}

func unavailable(err error) error {
	return fmt.Errorf("the datastore does not answer (%w); see postern status", err)
}

// Lease returns a lease that is renewed until it is closed, or ctx ends.
func (s *Store) Lease(ctx context.Context) (etcdlease.Lease, error) {
	lease, err := etcdlease.Hold(ctx, s.client)
	if err != nil {
		return lease, unavailable(err)
	}
	return lease, nil
}

// A Change is the sole right to write, across all servers. Every write checks that it still holds.
type Change struct {
	// History is the module's, as it was when the change began.
	History History

	store *Store
	lease etcdlease.Lease
	lock  *concurrency.Mutex
	all   map[string]mirror.Entry[History]
}

// Change waits for other changes to end, and begins one to a module. Close it.
func (s *Store) Change(ctx context.Context, name string) (*Change, error) {
	lease, err := s.Lease(context.WithoutCancel(ctx)) // Close ends it
	if err != nil {
		return nil, err
	}
	c := &Change{store: s, lease: lease, lock: concurrency.NewMutex(lease.Session, lockPrefix)}
	if err = c.lock.Lock(ctx); err == nil {
		c.all, _, err = s.Histories.FetchAll(ctx)
	}
	if err != nil {
		c.Close()
		return nil, unavailable(err)
	}
	c.History = History{name, c.all[name].Value.Versions}
	return c, nil
}

// Close lets the next change begin. If etcd is not reached, the lease runs out instead.
func (c *Change) Close() { c.lease.Close() }

// Append makes v the version in force, and gives it its number and time. stored
// is nil for a removal, and for bytes that an earlier version names.
func (c *Change) Append(ctx context.Context, v Version, stored []byte) (Version, error) {
	v.Number, v.Time = c.History.Last().Number+1, time.Now().UTC().Truncate(time.Second)
	versions := append(slices.Clone(c.History.Versions), v)
	history := History{c.History.Name, versions[max(0, len(versions)-KeptVersions):]}
	c.all[history.Name] = mirror.Entry[History]{Value: history}
	if len(c.all) > maxModules {
		return v, fmt.Errorf("%d modules have a history, which is the limit; free one with postern policy rm --purge", maxModules)
	}
	total := 0
	for _, size := range c.named() {
		total += size
	}
	if total > c.store.maxBytes {
		return v, fmt.Errorf("the installed modules and their histories would take more than %d MiB; free some with postern policy rm --purge", c.store.maxBytes>>20)
	}
	if err := c.write(ctx, stored); err != nil {
		return v, err
	}
	text, _ := json.Marshal(history)
	return v, c.commit(ctx, clientv3.OpPut(historyPrefix+history.Name, string(text)))
}

func (c *Change) write(ctx context.Context, stored []byte) error {
	id := ID(stored)
	for i, chunk := range slices.Collect(slices.Chunk(stored, chunkSize)) {
		if err := c.do(ctx, clientv3.OpPut(fmt.Sprintf("%s%s/%04d", chunkPrefix, id, i), string(chunk))); err != nil {
			return fmt.Errorf("%w; nothing has changed", err)
		}
	}
	return nil
}

// Purge removes the module and its history.
func (c *Change) Purge(ctx context.Context) error {
	delete(c.all, c.History.Name)
	return c.commit(ctx, clientv3.OpDelete(historyPrefix+c.History.Name))
}

func (c *Change) commit(ctx context.Context, op clientv3.Op) error {
	if err := c.do(ctx, op); err != nil {
		return fmt.Errorf("%w; postern policy history shows whether the change was made", err)
	}
	if err := c.removeUnnamed(ctx); err != nil {
		c.store.log.Warn("Unused policy versions stay in the datastore until the next change", "error", err)
	}
	return nil
}

// named returns the size of everything that a history names, by ID.
func (c *Change) named() map[string]int {
	sizes := map[string]int{}
	for _, history := range c.all {
		for _, v := range history.Value.Versions {
			sizes[v.ID] = v.StoredBytes
		}
	}
	return sizes
}

func (c *Change) removeUnnamed(ctx context.Context) error {
	listing, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := c.store.client.Get(listing, chunkPrefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	handled := c.named()
	for _, kv := range response.Kvs {
		id, _, _ := strings.Cut(strings.TrimPrefix(string(kv.Key), chunkPrefix), "/")
		if _, ok := handled[id]; !ok {
			handled[id] = 0
			err = cmp.Or(err, c.do(ctx, clientv3.OpDelete(chunkPrefix+id+"/", clientv3.WithPrefix())))
		}
	}
	return err
}

func (c *Change) do(ctx context.Context, op clientv3.Op) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := c.store.client.Txn(ctx).If(c.lock.IsOwner()).Then(op).Commit()
	switch {
	case err != nil:
		return fmt.Errorf("the datastore did not take a write: %w", err)
	case !response.Succeeded:
		return errors.New("this server lost touch with the datastore during the change")
	}
	return nil
}
