// Package policy decides the route of each connection: it asks the custom
// modules, in name order, and then the built-in one for the mode.
package policy

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/modules"
	"github.com/postern-project/postern/sdk"
)

// chainTimeout bounds one pass over the chain, and the wait for the first load,
// since a CONNECT is answered within eight seconds.
const chainTimeout = 5 * time.Second

var (
	errLoading  = errors.New("the policies are still being loaded; try again")
	errStopping = errors.New("the server is stopping")
	errNoTime   = errors.New("the modules before it used up the chain's time")
)

// Verdict is the chain's answer. It passes only for a Service.
type Verdict struct {
	sdk.Decision
	// Module names the module that decided or failed: a file's name without
	// .wasm, or builtin/MODE.
	Module string
	// Err is set if a module failed and its on-failure is deny. It is one safe
	// line that names the module. The connection gets 503.
	Err error
	// Selector is the parsed Decision.Selector of a tunnel-any decision.
	Selector labels.Selector
}

// Step is one module's part in a verdict.
type Step struct {
	Module   string
	Decision sdk.Decision
	Monitor  bool  // the answer was not acted on
	Err      error // the module failed; unless this is the last step, the chain went on
	Took     time.Duration
}

// Chain is the policies in force. It is safe for concurrent use.
type Chain struct {
	log     *slog.Logger
	current atomic.Pointer[generation] // nil before the first load
	loaded  chan struct{}              // closed once current is set
	cancel  context.CancelFunc
	recent  recent
	recheck chan struct{} // see [Chain.RecheckNeeded]
	scanned chan struct{} // gets a value after each reload, for one reader

	mu     sync.Mutex // one reload at a time; guards loader
	loader loader
}

// generation is the chain between two reloads. It never changes once it is published.
type generation struct {
	entries   []*entry // in order, the built-in last
	directory error    // why the plugins directory cannot be read
	mode      sdk.Mode // of the built-in
	closed    bool
	installed map[string]int // the last version of each installed module, or of its removal
}

// New returns a chain that follows live. It decides nothing before [Chain.Reload]
// or [Chain.Watch] has loaded it. cacheDir is for compiled code, and may be empty.
func New(live *config.Live, cacheDir string, log *slog.Logger) *Chain {
	ctx, cancel := context.WithCancel(context.Background())
	c := &Chain{log: log, loaded: make(chan struct{}), cancel: cancel, recheck: make(chan struct{}, 1), scanned: make(chan struct{}, 1)}
	c.recent.byKey = map[uint64]*list.Element{}
	c.loader = loader{ctx: ctx, live: live, cacheDir: cacheDir, log: log, builtinBinary: modules.Binary}
	c.loader.sources = sources{log: log, byName: map[string]*source{}}
	live.OnChange(func(*config.Config) { c.Reload() })
	return c
}

// Loaded is closed once the chain can decide.
func (c *Chain) Loaded() <-chan struct{} { return c.loaded }

// Decide returns the first answer other than pass, counts each module's, and
// records the request. A module in monitor mode is asked afterwards.
func (c *Chain) Decide(r *sdk.Request) Verdict {
	return c.put(r, func(s *generation, q *question) (Verdict, bool) {
		q.live, q.log = true, c.log
		verdict, current := s.run(q, func(e *entry, step Step) { e.counters.record(c.log, r, step) })
		if current {
			c.recent.add(q.call.Key, q.facts, r.Time)
		}
		return verdict, current
	})
}

// Explain is Decide with each module's part. It counts and records nothing.
func (c *Chain) Explain(r *sdk.Request) (Verdict, []Step) {
	var steps []Step
	verdict := c.put(r, func(s *generation, q *question) (Verdict, bool) {
		steps = nil
		return s.run(q, func(_ *entry, step Step) { steps = append(steps, step) })
	})
	return verdict, steps
}

// question is a request on its way through the chain.
type question struct {
	request sdk.Request
	call    sandbox.Call
	facts   []byte // the start of call.Request: all but the time
	// live is set if a connection waits for the answer. Otherwise the question must leave no trace.
	live bool
	log  *slog.Logger // of a live question
}

var (
	questions = sync.Pool{New: func() any { return new(question) }}
	keySeed   = maphash.MakeSeed()
)

// encode writes the time last, so that what comes before it is the same whenever the request is.
func (q *question) encode(r *sdk.Request, mode sdk.Mode) {
	at := sdk.Request{Time: r.Time}
	q.request, q.live = *r, false
	q.request.Time, q.request.Mode = time.Time{}, mode
	q.facts = q.request.AppendWire(q.call.Request[:0])
	q.request.Time = at.Time
	q.call = sandbox.Call{Request: at.AppendWire(q.facts), Key: maphash.Bytes(keySeed, q.facts)}
}

// put calls run with the current generation, and again for as long as run reports that it has been replaced.
func (c *Chain) put(r *sdk.Request, run func(*generation, *question) (verdict Verdict, current bool)) Verdict {
	q := questions.Get().(*question)
	defer questions.Put(q)
	for {
		s, err := c.snapshot()
		if err != nil {
			return Verdict{Decision: sdk.Deny(err.Error()), Err: err}
		}
		// After SIGHUP the configured mode is ahead of the chain's for a moment, and
		// a module must be told the one that will really route.
		q.encode(r, s.mode)
		if verdict, current := run(s, q); current {
			return verdict
		}
	}
}

func (c *Chain) snapshot() (*generation, error) {
	if c.current.Load() == nil {
		select {
		case <-c.loaded:
		case <-time.After(chainTimeout):
			return nil, errLoading
		}
	}
	if s := c.current.Load(); !s.closed {
		return s, nil
	}
	return nil, errStopping
}

// run reports false if a reload has closed one of the generation's modules. The
// request then starts again, so that no verdict mixes two chains. observe may be nil.
func (s *generation) run(q *question, observe func(*entry, Step)) (verdict Verdict, current bool) {
	start, elapsed := time.Now(), time.Duration(0)
	for _, e := range s.entries {
		if e.state == StateRejected {
			continue
		}
		if q.live && e.monitored() {
			e.monitor(q.log, &q.request)
			continue
		}
		answer, err := e.ask(q.call, chainTimeout-elapsed)
		if errors.Is(err, sandbox.ErrClosed) {
			return Verdict{}, false
		}
		if q.live {
			answer = e.counters.limits.apply(answer, start)
		}
		step := Step{Module: e.name, Decision: answer.Decision, Monitor: e.monitored(), Err: err}
		step.Took = time.Since(start) - elapsed
		elapsed += step.Took
		if observe != nil {
			observe(e, step)
		}
		switch {
		case step.Monitor:
		case err != nil && e.options.OnFailure == config.FailDeny:
			err = fmt.Errorf("policy %s failed: %w", e.name, err)
			return Verdict{Decision: sdk.Deny(err.Error()), Module: e.name, Err: err}, true
		case answer.Action != sdk.ActionPass:
			return Verdict{Decision: answer.Decision, Module: e.name, Selector: answer.Nodes}, true
		}
	}
	return Verdict{}, true
}

// Reload brings the chain up to date with the configuration and the plugins
// directory, and tries again whatever failed before. A fault is logged and
// shown by [Chain.Status]; it never stops the server.
func (c *Chain) Reload() { c.reload(true) }

func (c *Chain) reload(retry bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if before := c.current.Load(); !c.loader.awaitInstalled && (before == nil || !before.closed) {
		c.publish(c.loader.next(before, retry))
	}
}

// Close frees the modules, once the decisions in progress are made.
func (c *Chain) Close() {
	c.cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.publish(&generation{closed: true})
}

func (c *Chain) publish(after *generation) {
	before := c.current.Swap(after)
	if before == nil {
		close(c.loaded)
		before = &generation{}
	}
	for _, e := range before.entries {
		if next := after.find(e.name); e.module != nil && (next == nil || next.module != e.module) {
			e.module.Close()
		}
	}
	if !after.closed && logChanges(c.log, before, after) {
		c.loader.pruneCache(after)
		for _, e := range after.entries {
			if e != before.find(e.name) {
				c.loader.sources.keep(e)
			}
		}
	}
	if needsRecheck(before, after) {
		background.Wake(c.recheck)
	}
	background.Wake(c.scanned)
}

// without returns the chain less some of its modules.
func (s *generation) without(omit func(*entry) bool) *generation {
	return &generation{entries: slices.DeleteFunc(slices.Clone(s.entries), omit), mode: s.mode}
}

func (s *generation) find(name string) *entry {
	for _, e := range s.entries {
		if e.name == name {
			return e
		}
	}
	return nil
}
