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
)

const (
	keptFailures = 100
	watchBacklog = 4096
	maxRecorded  = 300 // bytes of a target or a client's name
)

// State is where a connection stands.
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
	Target string    `json:"target"`
	Status int       `json:"status"`
	Route

	// ConnectSeconds is the time to the answer, and DurationSeconds the time to the end or to now.
	ConnectSeconds  float64 `json:"connectSeconds"`
	DurationSeconds float64 `json:"durationSeconds"`
	// BytesUp went to the destination.
	BytesUp   int64    `json:"bytesUp"`
	BytesDown int64    `json:"bytesDown"`
	Failure   *Failure `json:"failure,omitempty"`
	// Repeats counts the earlier failures of this target and reason that a listing folds into this one.
	Repeats int `json:"repeats,omitempty"`
}

// Connections is what the ledger holds at one moment, oldest first.
type Connections struct {
	Open     []Record `json:"open"`
	Failures []Record `json:"failures"`
}

// Ledger accounts for connections: the open ones, the latest failures, the
// metrics and the access log. Nothing in it makes a connection wait.
type Ledger struct {
	metrics *metrics
	access  *AccessLog // nil if there is none
	lastID  atomic.Uint64

	mu       sync.Mutex // guards the rest
	open     map[uint64]*Conn
	failures []Record
	watchers map[chan Record]struct{}
	ended    map[Via]traffic // of connections that are closed
}

type traffic struct{ connections, up, down int64 }

// NewLedger returns an empty ledger. The access log may be nil.
func NewLedger(registerer prometheus.Registerer, access *AccessLog) *Ledger {
	l := &Ledger{access: access, open: map[uint64]*Conn{}, watchers: map[chan Record]struct{}{}, ended: map[Via]traffic{}}
	l.metrics = newMetrics(registerer, l)
	return l
}

func (l *Ledger) begin(client, target string) Record {
	return Record{ID: l.lastID.Add(1), Time: time.Now(), Client: plaintext.Line(client, maxRecorded), Target: plaintext.Line(target, maxRecorded)}
}

func (l *Ledger) opened(r Record, made link) *Conn {
	r.State, r.Status, r.Route = StateOpen, 200, made.route
	r.ConnectSeconds = time.Since(r.Time).Seconds()
	l.metrics.connected(r)
	c := &Conn{Stream: made.stream, ledger: l, record: r}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open[r.ID] = c
	l.publish(r)
	return c
}

func (l *Ledger) closed(c *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open[c.record.ID] == nil {
		return
	}
	r := c.Record()
	r.State = StateClosed
	delete(l.open, r.ID)
	sum := l.ended[r.Via]
	l.ended[r.Via] = traffic{up: sum.up + r.BytesUp, down: sum.down + r.BytesDown}
	l.publish(r)
	l.access.add(r)
}

func (l *Ledger) failed(r Record, f *Failure) {
	r.State, r.Status, r.Route, r.Failure = StateFailed, f.Status, f.route, f
	r.Via = cmp.Or(r.Via, ViaNone)
	r.ConnectSeconds = time.Since(r.Time).Seconds()
	r.DurationSeconds = r.ConnectSeconds
	l.metrics.failed(r)
	l.access.add(r)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.publish(r)
	// One target that fails each second must not push all others out.
	if i := slices.IndexFunc(l.failures, func(old Record) bool { return old.Target == r.Target && old.Failure.Reason == f.Reason }); i >= 0 {
		r.Repeats = l.failures[i].Repeats + 1
		l.failures = slices.Delete(l.failures, i, i+1)
	} else if len(l.failures) == keptFailures {
		l.failures = slices.Delete(l.failures, 0, 1)
	}
	l.failures = append(l.failures, r)
}

// publish ends a watch that has fallen behind, as one with gaps would mislead.
func (l *Ledger) publish(r Record) {
	for watcher := range l.watchers {
		select {
		case watcher <- r:
		default:
			delete(l.watchers, watcher)
			close(watcher)
		}
	}
}

// Connections returns the open connections and the latest failures.
func (l *Ledger) Connections() Connections { return l.list(nil) }

func (l *Ledger) list(watcher chan Record) Connections {
	l.mu.Lock()
	open, failures := slices.Collect(maps.Values(l.open)), append([]Record{}, l.failures...)
	if watcher != nil {
		l.watchers[watcher] = struct{}{}
	}
	l.mu.Unlock()
	records := make([]Record, len(open))
	for i, c := range open {
		records[i] = c.Record()
	}
	slices.SortFunc(records, func(a, b Record) int { return cmp.Compare(a.ID, b.ID) })
	return Connections{Open: records, Failures: failures}
}

// Watch sends what Connections returns, and then each change until ctx ends.
func (l *Ledger) Watch(ctx context.Context, send func(Record) error) error {
	changes := make(chan Record, watchBacklog)
	now := l.list(changes)
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.watchers, changes)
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
func (l *Ledger) totals() map[Via]traffic {
	l.mu.Lock()
	defer l.mu.Unlock()
	totals := maps.Clone(l.ended)
	for _, c := range l.open {
		up, down := c.Transferred()
		sum := totals[c.record.Via]
		totals[c.record.Via] = traffic{sum.connections + 1, sum.up + up, sum.down + down}
	}
	return totals
}

// CloseAll closes every open connection.
func (l *Ledger) CloseAll() {
	l.mu.Lock()
	open := slices.Collect(maps.Values(l.open))
	l.mu.Unlock()
	for _, c := range open {
		_ = c.Close()
	}
}

// Conn is a connection that the Router made. The caller must Close or Splice it.
type Conn struct {
	Stream

	ledger *Ledger
	record Record
}

// Record describes the connection as it is now.
func (c *Conn) Record() Record {
	r := c.record
	r.BytesUp, r.BytesDown = c.Transferred()
	r.DurationSeconds = time.Since(r.Time).Seconds()
	return r
}

// Splice relays between client and the destination until both are done, and closes both.
func (c *Conn) Splice(client net.Conn) {
	c.Stream.Splice(client)
	c.ledger.closed(c)
}

// Close ends the connection. It may be called twice, and during any other call.
func (c *Conn) Close() error {
	err := c.Stream.Close()
	c.ledger.closed(c)
	return err
}
