package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/internal/artifact"
	"github.com/postern-project/postern/host/policy/meter"
	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/sdk"
)

// No file's name holds a slash, so these cannot clash with a custom module's.
const (
	builtinPrefix  = "builtin/"
	directoryEntry = "plugins-dir/"
)

// content is a module's bytes, or why there are none.
type content struct {
	artifact.Artifact

	sum     string
	err     error
	origin  Origin // empty if there is no module of that name, and for a built-in
	version int    // of an installed module
}

func newContent(a artifact.Artifact, err error) content {
	if err != nil {
		return content{err: err}
	}
	return content{Artifact: a, sum: sandbox.Sum(a.Binary)}
}

func (c content) identity() string {
	if c.err != nil {
		return c.err.Error()
	}
	return c.sum
}

// loader works out each generation from the one before.
type loader struct {
	ctx       context.Context // ends when the chain is closed, to cut a compilation short
	live      *config.Live
	cacheDir  string
	log       *slog.Logger
	directory directory
	sources   sources

	installed      map[string]installed
	awaitInstalled bool // nothing loads before the datastore has been read

	keys    artifact.Keys // nil if modules need no signature
	keysErr error

	builtinBinary func(sdk.Mode) ([]byte, error)
}

// next returns the chain that should follow before, which is nil at start.
func (ld *loader) next(before *generation, retry bool) *generation {
	cfg, start := ld.live.Current(), before == nil
	if start || retry || ld.keysErr != nil {
		ld.keys, ld.keysErr = artifact.ReadKeys(cfg.PolicyKeys)
	}
	if ld.sources.update(ld.ctx, cfg.Policies, retry); start {
		ld.sources.await(ld.ctx, firstFetchWait, false)
		before = &generation{}
	}
	firstScan := start || before.find(directoryEntry) != nil
	after := &generation{mode: sdk.Mode(cfg.EgressSelectorMode), directory: ld.scan(cfg), installed: map[string]int{}}
	if after.directory != nil && firstScan {
		// It may hold modules that deny, so connections fail.
		unread := content{err: after.directory}
		after.entries = append(after.entries, ld.update(before, directoryEntry, unread, config.DefaultPolicy(), true, false))
	}
	for name, module := range ld.installed {
		after.installed[name] = module.Number
	}
	for _, name := range ld.names(cfg) {
		module, options := ld.resolve(cfg, name, start)
		_, listed := cfg.Policies[name]
		switch old := before.find(name); {
		case errors.Is(module.err, errFetching) && old != nil:
			after.entries = append(after.entries, old)
		case errors.Is(module.err, errFetching) && !start:
		default:
			// A source that is added while the server runs changes nothing until it has loaded.
			required := firstScan || listed && module.origin != OriginSource
			after.entries = append(after.entries, ld.update(before, name, module, options, required, retry))
		}
	}
	after.entries = append(after.entries, ld.builtin(before, after.mode))
	return after
}

func (ld *loader) scan(cfg *config.Config) error {
	return ld.directory.scan(cfg.PluginsDir, cfg.IsSet("plugins-dir"), len(cfg.PolicyKeys) > 0)
}

func compareNames(a, b string) int { return strings.Compare(a+extension, b+extension) }

// names lists the custom modules, in the order of the chain.
func (ld *loader) names(cfg *config.Config) []string {
	names := slices.Collect(maps.Keys(ld.directory.files))
	for name, module := range ld.installed {
		if !module.Removed {
			names = append(names, name)
		}
	}
	for name, options := range cfg.Policies {
		// A module that was removed on purpose has not gone missing.
		if !ld.installed[name].Removed || options.Source != "" {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, compareNames)
	return slices.Compact(names)
}

// resolve returns the module and the options that a name should have.
func (ld *loader) resolve(cfg *config.Config, name string, start bool) (module content, options config.Policy) {
	options = configured(cfg, name)
	switch stored, found := ld.installed[name]; {
	case found && !stored.Removed:
		return stored.resolve(options)
	case options.Source != "":
		module = ld.sources.byName[name].content(start)
		module.origin = OriginSource
	case ld.directory.files[name] != nil:
		module = ld.directory.files[name].content
		module.origin = OriginFile
	default:
		module.err = missingError(filepath.Join(cfg.PluginsDir, name+extension))
	}
	return module, options
}

func configured(cfg *config.Config, name string) config.Policy {
	if options, listed := cfg.Policies[name]; listed {
		return options
	}
	return config.DefaultPolicy()
}

// missingError is the path of a listed module's file.
type missingError string

func (e missingError) Error() string {
	return "its file " + string(e) + " is missing; put it there, or remove the entry from policies"
}

func (ld *loader) builtin(before *generation, mode sdk.Mode) *entry {
	name := builtinPrefix + string(mode)
	if old := before.find(name); old != nil && old.state == StateActive {
		return old
	}
	options := config.DefaultPolicy()
	options.Timeout = time.Second
	binary, err := ld.builtinBinary(mode)
	// A failure here would stop all routing, so it is tried again at every scan.
	return ld.update(before, name, newContent(artifact.Artifact{Binary: binary}, err), options, true, true)
}

// update returns the entry for a name. If the module or the options are refused,
// what ran before goes on running; if nothing did, and required is set, the entry fails.
func (ld *loader) update(before *generation, name string, module content, options config.Policy, required, retry bool) *entry {
	old := before.find(name)
	if old == nil {
		old = &entry{name: name, state: StateRejected, counters: newCounters()}
	}
	e := *old
	e.tried = attempt{module.identity(), module.origin, module.version, module.Artifact, ld.keys, options}
	e.tried.signed.Binary = nil
	if reflect.DeepEqual(old.tried, e.tried) && (old.state == StateActive || !retry || errors.Is(old.problem, meter.ErrTooCostly)) {
		return old
	}
	if _, missing := errors.AsType[missingError](module.err); missing {
		e.module, e.running = nil, content{}
	}
	switch e.problem = ld.start(&e, module, options); {
	case e.problem == nil:
		e.state = StateActive
	case e.module != nil:
		e.state = StateStale
		if e.running.sum != module.sum && e.running.version == module.version {
			// A bad file must not hold up new options. If they are bad too, the old ones stay.
			_ = ld.start(&e, e.running, options)
		}
	case required || old.state != StateRejected:
		e.state, e.options = StateFailed, options
	default:
		e.options = options
	}
	return &e
}

// start makes e run module under options. After an error e is as it was.
func (ld *loader) start(e *entry, module content, options config.Policy) error {
	if module.err != nil {
		return module.err
	}
	if options.SHA256 != "" && options.SHA256 != module.sum {
		return fmt.Errorf("its sha256 is %s, not the pinned one; restore the file or change the pin", module.sum)
	}
	if !e.builtin() && (ld.keys != nil || ld.keysErr != nil) {
		if err := cmp.Or(ld.keysErr, ld.keys.Verify(module.Artifact)); err != nil {
			return err
		}
	}
	if e.module == nil || e.running.sum != module.sum || !sameSandbox(e.options, options) {
		limits := sandbox.Options{
			Timeout: options.Timeout, MemoryLimit: options.MemoryLimit, Settings: options.Settings,
			Trusted: e.builtin(), Log: ld.log.With("policy", e.name),
		}
		if ld.cacheDir != "" {
			limits.CacheDir = filepath.Join(ld.cacheDir, module.sum)
		}
		loaded, err := sandbox.Load(ld.ctx, module.Binary, limits)
		if err != nil {
			return err
		}
		e.module, e.since = loaded, time.Now()
	}
	e.running, e.options = module, options
	return nil
}

// try reports whether a module would load, and leaves the chain as it is.
func (ld *loader) try(name string, module content, options config.Policy) error {
	e := entry{name: name}
	err := ld.start(&e, module, options)
	if err == nil {
		e.module.Close()
	}
	return err
}

// pruneCache removes the machine code of modules that have left the chain.
func (ld *loader) pruneCache(s *generation) {
	cached, _ := os.ReadDir(ld.cacheDir)
	for _, dir := range cached {
		if !slices.ContainsFunc(s.entries, func(e *entry) bool { return dir.Name() == e.running.sum || dir.Name() == e.tried.module }) {
			_ = os.RemoveAll(filepath.Join(ld.cacheDir, dir.Name()))
		}
	}
}

// logChanges tells the operator what a reload did, and reports whether it did anything.
func logChanges(log *slog.Logger, before, after *generation) (changed bool) {
	if after.directory != nil && fmt.Sprint(after.directory) != fmt.Sprint(before.directory) {
		log.Error("The plugins directory cannot be used", "error", after.directory)
	}
	for _, e := range after.entries {
		if old := before.find(e.name); e != old {
			changed = true
			e.logState(log.With("policy", e.name))
		}
	}
	for _, e := range before.entries {
		if after.find(e.name) == nil {
			changed = true
			log.Info("Policy removed", "policy", e.name)
		}
	}
	return changed
}

func (e *entry) logState(log *slog.Logger) {
	switch e.state {
	case StateActive:
		log.Info("Policy loaded", "mode", e.options.Mode, "sha256", e.running.sum, "origin", cmp.Or(e.running.origin, "builtin"))
	case StateStale:
		log.Error("Policy not replaced; the former version stays in force", "error", e.problem)
	case StateRejected:
		log.Error("Policy not loaded; the chain is unchanged", "error", e.problem)
	case StateFailed:
		log.Error("Policy not loaded; its on-failure applies to every connection", "mode", e.options.Mode, "on-failure", e.options.OnFailure, "error", e.problem)
	}
}
