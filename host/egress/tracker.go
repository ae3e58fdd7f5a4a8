package egress

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/sdk"
)

const (
	keptFailures = 100
	watchBacklog = 4096
	maxRecorded  = 300 // bytes of a target or a client's name
)

// State says whether a connection is open, closed or failed.
type State string

// The states.
const (
	StateOpen   State = "open"
	StateClosed State = "closed"
	StateFailed State = "failed"
)

// Record describes one connection. It is also a line of the access log.
type Record struct {
	ID     uint64    `json:"id"`
	Time   time.Time `json:"time"` // of the request
	State  State     `json:"state"`
	Client string    `json:"client"`
	// Caller is the API server's selection: cluster or controlplane.
	Caller string `json:"caller"`
	Target string `json:"target"`
	Status int    `json:"status"`
	Route

	// ConnectSeconds is the time to the answer, and DurationSeconds the time to the end or to now.
	ConnectSeconds  float64 `json:"connectSeconds"`
	DurationSeconds float64 `json:"durationSeconds"`
	// BytesUp went to the destination.
	BytesUp   int64    `json:"bytesUp"`
	BytesDown int64    `json:"bytesDown"`
	Failure   *Failure `json:"failure,omitempty"`
	// ClosedBy names the command or the policy that ended the connection, if one did.
	ClosedBy string `json:"closedBy,omitempty"`
	// Repeats counts the earlier failures of this target and reason that a listing folds into this one.
	Repeats int `json:"repeats,omitempty"`
}

// Connections is what the tracker holds at one moment, oldest first.
type Connections struct {
	Open     []Record `json:"open"`
	Failures []Record `json:"failures"`
}

// Tracker accounts for connections: the open ones, the latest failures, the
// metrics and the access log. Nothing in it makes a connection wait.
type Tracker struct {
	metrics *metrics
	access  *AccessLog // nil if there is none
	lastID  atomic.Uint64

	mu       sync.Mutex // guards the rest
	open     map[uint64]*Conn
	failures []Record
	watchers map[chan Record]struct{}
	ended    map[Via]traffic // of connections that are closed
}

// Ledger is the former name of Tracker.
//
// Deprecated: use [Tracker].
type Ledger = Tracker

// NewLedger is the former name of NewTracker.
//
// Deprecated: use [NewTracker].
func NewLedger(r prometheus.Registerer, access *AccessLog) *Tracker { return NewTracker(r, access) }

type traffic struct{ connections, up, down int64 }

// NewTracker returns an empty tracker. The access log may be nil.
func NewTracker(registerer prometheus.Registerer, access *AccessLog) *Tracker {
	t := &Tracker{access: access, open: map[uint64]*Conn{}, watchers: map[chan Record]struct{}{}, ended: map[Via]traffic{}}
	t.metrics = newMetrics(registerer, t)
	return t
}

func (t *Tracker) begin(caller sdk.Caller, client, target string) Record {
	return Record{ID: t.lastID.Add(1), Time: time.Now(), Caller: caller.String(), Client: plaintext.Line(client, maxRecorded), Target: plaintext.Line(target, maxRecorded)}
}

func (t *Tracker) opened(r Record, q query, made link) *Conn {
	r.State, r.Status, r.Route = StateOpen, 200, made.route
	r.ConnectSeconds = time.Since(r.Time).Seconds()
	t.metrics.connected(r)
	c := &Conn{Stream: made.stream, tracker: t, record: r, decided: &decided{q, made.questions}}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open[r.ID] = c
	t.publish(r)
	return c
}

func (t *Tracker) closed(c *Conn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open[c.record.ID] == nil {
		return
	}
	r := c.Record()
	r.State = StateClosed
	delete(t.open, r.ID)
	sum := t.ended[r.Via]
	t.ended[r.Via] = traffic{up: sum.up + r.BytesUp, down: sum.down + r.BytesDown}
	t.publish(r)
	t.access.add(r)
}

func (t *Tracker) failed(r Record, f *Failure) {
	r.State, r.Status, r.Route, r.Failure = StateFailed, f.Status, f.route, f
	r.Via = cmp.Or(r.Via, ViaNone)
	r.ConnectSeconds = time.Since(r.Time).Seconds()
	r.DurationSeconds = r.ConnectSeconds
	t.metrics.failed(r)
	t.access.add(r)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.publish(r)
	// One target that fails each second must not push all others out.
	if i := slices.IndexFunc(t.failures, func(old Record) bool { return old.Target == r.Target && old.Failure.Reason == f.Reason }); i >= 0 {
		r.Repeats = t.failures[i].Repeats + 1
		t.failures = slices.Delete(t.failures, i, i+1)
	} else if len(t.failures) == keptFailures {
		t.failures = slices.Delete(t.failures, 0, 1)
	}
	t.failures = append(t.failures, r)
}

// publish ends a watch that has fallen behind, as one with gaps would mislead.
func (t *Tracker) publish(r Record) {
	for watcher := range t.watchers {
		select {
		case watcher <- r:
		default:
			delete(t.watchers, watcher)
			close(watcher)
		}
	}
}

// Connections returns the open connections and the latest failures.
func (t *Tracker) Connections() Connections { return t.list(nil) }

func (t *Tracker) list(watcher chan Record) Connections {
	t.mu.Lock()
	open, failures := slices.Collect(maps.Values(t.open)), append([]Record{}, t.failures...)
	if watcher != nil {
		t.watchers[watcher] = struct{}{}
	}
	t.mu.Unlock()
	records := make([]Record, len(open))
	for i, c := range open {
		records[i] = c.Record()
	}
	slices.SortFunc(records, func(a, b Record) int { return cmp.Compare(a.ID, b.ID) })
	return Connections{Open: records, Failures: failures}
}

// Watch sends what Connections returns, and then each change until ctx ends.
func (t *Tracker) Watch(ctx context.Context, send func(Record) error) error {
	changes := make(chan Record, watchBacklog)
	now := t.list(changes)
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.watchers, changes)
	}()
	for _, r := range slices.Concat(now.Failures, now.Open) {
		if err := send(r); err != nil {
			return err
		}
	}
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case r, ok := <-changes:
			if !ok {
				return errors.New("connections come faster than this watch reads them; set access-log to keep them all")
			}
			if err := send(r); err != nil {
				return err
			}
		}
	}
}

// totals includes what open connections have moved so far, so that a stream
// which lasts for days does not show up as one spike.
func (t *Tracker) totals() map[Via]traffic {
	t.mu.Lock()
	defer t.mu.Unlock()
	totals := maps.Clone(t.ended)
	for _, c := range t.open {
		up, down := c.Transferred()
		sum := totals[c.record.Via]
		totals[c.record.Via] = traffic{sum.connections + 1, sum.up + up, sum.down + down}
	}
	return totals
}

// CloseAll closes every open connection.
func (t *Tracker) CloseAll() {
	for _, c := range t.openConns() {
		_ = c.Close()
	}
}

// openConns returns the oldest first.
func (t *Tracker) openConns() []*Conn {
	t.mu.Lock()
	open := slices.Collect(maps.Values(t.open))
	t.mu.Unlock()
	slices.SortFunc(open, func(a, b *Conn) int { return cmp.Compare(a.record.ID, b.record.ID) })
	return open
}

// Conn is a connection that the Router made. The caller must Close or Splice it.
type Conn struct {
	Stream

	tracker  *Tracker
	record   Record
	decided  *decided // a pointer, since the release's Conn is comparable
	closedBy atomic.Pointer[string]
}

// decided is what the policies were asked before a connection was made.
type decided struct {
	query     query
	questions []candidate
}

// Record describes the connection as it is now.
func (c *Conn) Record() Record {
	r := c.record
	if by := c.closedBy.Load(); by != nil {
		r.ClosedBy = *by
	}
	r.BytesUp, r.BytesDown = c.Transferred()
	r.DurationSeconds = time.Since(r.Time).Seconds()
	return r
}

// Splice relays between client and the destination until both are done, and closes both.
func (c *Conn) Splice(client net.Conn) {
	c.Stream.Splice(client)
	c.tracker.closed(c)
}

// Close ends the connection. It may be called twice, and during any other call.
func (c *Conn) Close() error {
	err := c.Stream.Close()
	c.tracker.closed(c)
	return err
}
