package policy

import (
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
	"github.com/postern-project/postern/host/policy/meter"
	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/sdk"
)

// No file's name holds a slash, so these cannot clash with a custom module's.
const (
	builtinPrefix  = "builtin/"
	directoryEntry = "plugins-dir/"
)

// loader works out each generation from the one before.
type loader struct {
	ctx       context.Context // ends when the chain is closed, to cut a compilation short
	live      *config.Live
	cacheDir  string
	log       *slog.Logger
	directory directory

	builtinBinary func(sdk.Mode) ([]byte, error)
}

// next returns the chain that should follow before, which is nil at start.
func (ld *loader) next(before *generation, retry bool) *generation {
	cfg := ld.live.Current()
	firstScan := before == nil || before.find(directoryEntry) != nil
	if before == nil {
		before = &generation{}
	}
	after := &generation{mode: sdk.Mode(cfg.EgressSelectorMode), directory: ld.directory.scan(cfg.PluginsDir, cfg.IsSet("plugins-dir"))}
	if after.directory != nil && firstScan {
		// It may hold modules that deny, so connections fail.
		unread := content{err: after.directory}
		after.entries = append(after.entries, ld.update(before, directoryEntry, unread, config.DefaultPolicy(), true, false))
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(cfg.Policies)), maps.Keys(ld.directory.files))
	slices.SortFunc(names, func(a, b string) int { return strings.Compare(a+extension, b+extension) })
	for _, name := range slices.Compact(names) {
		options, listed := cfg.Policies[name]
		if !listed {
			options = config.DefaultPolicy()
		}
		file := content{err: fmt.Errorf("its file %s is missing; put it there, or remove the entry from policies", filepath.Join(cfg.PluginsDir, name+extension))}
		if found := ld.directory.files[name]; found != nil {
			file = found.content
		}
		after.entries = append(after.entries, ld.update(before, name, file, options, listed || firstScan, retry))
	}
	after.entries = append(after.entries, ld.builtin(before, after.mode))
	return after
}

func (ld *loader) builtin(before *generation, mode sdk.Mode) *entry {
	name := builtinPrefix + string(mode)
	if old := before.find(name); old != nil && old.state == StateActive {
		return old
	}
	options := config.DefaultPolicy()
	options.Timeout = time.Second
	// A failure here would stop all routing, so it is tried again at every scan.
	return ld.update(before, name, newContent(ld.builtinBinary(mode)), options, true, true)
}

// update returns the entry for a name. If the file or the options are refused,
// what ran before goes on running; if nothing did, and required is set, the entry fails.
func (ld *loader) update(before *generation, name string, file content, options config.Policy, required, retry bool) *entry {
	old := before.find(name)
	if old == nil {
		old = &entry{name: name, state: StateRejected, counters: newCounters()}
	}
	unchanged := old.triedFile == file.identity() && reflect.DeepEqual(old.triedOptions, options)
	if unchanged && (old.state == StateActive || !retry || errors.Is(old.problem, meter.ErrTooCostly)) {
		return old
	}
	e := *old
	e.triedFile, e.triedOptions = file.identity(), options
	if name != directoryEntry && !e.builtin() && ld.directory.files[name] == nil {
		e.module, e.running = nil, content{}
	}
	switch e.problem = ld.start(&e, file, options); {
	case e.problem == nil:
		e.state = StateActive
	case e.module != nil:
		e.state = StateStale
		if e.running.sum != file.sum {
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

// start makes e run file under options. After an error e is as it was.
func (ld *loader) start(e *entry, file content, options config.Policy) error {
	if file.err != nil {
		return file.err
	}
	if options.SHA256 != "" && options.SHA256 != file.sum {
		return fmt.Errorf("its sha256 is %s, not the pinned one; restore the file or change the pin", file.sum)
	}
	if e.module == nil || e.running.sum != file.sum || !sameSandbox(e.options, options) {
		limits := sandbox.Options{
			Timeout: options.Timeout, MemoryLimit: options.MemoryLimit, Settings: options.Settings,
			Trusted: e.builtin(), Log: ld.log.With("policy", e.name),
		}
		if ld.cacheDir != "" {
			limits.CacheDir = filepath.Join(ld.cacheDir, file.sum)
		}
		module, err := sandbox.Load(ld.ctx, file.binary, limits)
		if err != nil {
			return err
		}
		e.module, e.running, e.since = module, file, time.Now()
	}
	e.options = options
	return nil
}

// pruneCache removes the machine code of modules that have left the chain.
func (ld *loader) pruneCache(s *generation) {
	cached, _ := os.ReadDir(ld.cacheDir)
	for _, dir := range cached {
		if !slices.ContainsFunc(s.entries, func(e *entry) bool { return dir.Name() == e.running.sum || dir.Name() == e.triedFile }) {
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
		log.Info("Policy loaded", "mode", e.options.Mode, "sha256", e.running.sum)
	case StateStale:
		log.Error("Policy not replaced; the former version stays in force", "error", e.problem)
	case StateRejected:
		log.Error("Policy not loaded; the chain is unchanged", "error", e.problem)
	case StateFailed:
		log.Error("Policy not loaded; its on-failure applies to every connection", "mode", e.options.Mode, "on-failure", e.options.OnFailure, "error", e.problem)
	}
}
