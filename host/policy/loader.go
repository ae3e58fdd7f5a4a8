package policy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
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
	builtinPrefix = "builtin/"
	directoryLink = "plugins-dir/"
)

// loader works out each snapshot from the one before.
type loader struct {
	ctx       context.Context // ends when the chain is closed, to cut a compilation short
	live      *config.Live
	cacheDir  string
	log       *slog.Logger
	directory directory

	builtinBinary func(sdk.Mode) ([]byte, error)
}

func (l *link) builtin() bool { return strings.HasPrefix(l.name, builtinPrefix) }

// next returns the chain that should follow before, which is nil at start.
func (ld *loader) next(before *snapshot, retry bool) *snapshot {
	cfg := ld.live.Current()
	firstLook := before == nil || before.find(directoryLink) != nil
	if before == nil {
		before = &snapshot{}
	}
	after := &snapshot{mode: sdk.Mode(cfg.EgressSelectorMode), directory: ld.directory.scan(cfg.PluginsDir, cfg.IsSet("plugins-dir"))}
	if after.directory != nil && firstLook {
		// Nobody knows which guards are in there.
		unread := content{err: after.directory}
		after.links = append(after.links, ld.update(before, directoryLink, unread, config.DefaultPolicy(), true, false))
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
		after.links = append(after.links, ld.update(before, name, file, options, listed || firstLook, retry))
	}
	after.links = append(after.links, ld.builtin(before, after.mode))
	return after
}

func (ld *loader) builtin(before *snapshot, mode sdk.Mode) *link {
	name := builtinPrefix + string(mode)
	if old := before.find(name); old != nil && old.state == StateActive {
		return old
	}
	options := config.DefaultPolicy()
	options.Timeout = time.Second
	// A failure here would stop all routing, so it is tried again at every look.
	return ld.update(before, name, newContent(ld.builtinBinary(mode)), options, true, true)
}

// update returns the link for a name. If the file or the options are refused,
// what ran before goes on running; if nothing did, and required is set, the link fails.
func (ld *loader) update(before *snapshot, name string, file content, options config.Policy, required, retry bool) *link {
	old := before.find(name)
	if old == nil {
		old = &link{name: name, state: StateRejected, tally: newTally()}
	}
	unchanged := old.triedFile == file.identity() && sameOptions(old.triedOptions, options)
	if unchanged && (old.state == StateActive || !retry || errors.Is(old.problem, meter.ErrTooCostly)) {
		return old
	}
	l := *old
	l.triedFile, l.triedOptions = file.identity(), options
	if name != directoryLink && !l.builtin() && ld.directory.files[name] == nil {
		l.module, l.running = nil, content{}
	}
	switch l.problem = ld.start(&l, file, options); {
	case l.problem == nil:
		l.state = StateActive
	case l.module != nil:
		l.state = StateStale
		if l.running.sum != file.sum {
			// A bad file must not hold up new options. If they are bad too, the old ones stay.
			_ = ld.start(&l, l.running, options)
		}
	case required || old.state != StateRejected:
		l.state, l.options = StateFailed, options
	default:
		l.options = options
	}
	return &l
}

// start makes l run file under options. After an error l is as it was.
func (ld *loader) start(l *link, file content, options config.Policy) error {
	if file.err != nil {
		return file.err
	}
	if options.SHA256 != "" && options.SHA256 != file.sum {
		return fmt.Errorf("its sha256 is %s, not the pinned one; restore the file or change the pin", file.sum)
	}
	if l.module == nil || l.running.sum != file.sum || !sameSandbox(l.options, options) {
		terms := sandbox.Options{
			Timeout: options.Timeout, MemoryLimit: options.MemoryLimit, Settings: options.Settings,
			Trusted: l.builtin(), Log: ld.log.With("policy", l.name),
		}
		if ld.cacheDir != "" {
			terms.CacheDir = filepath.Join(ld.cacheDir, file.sum)
		}
		module, err := sandbox.Load(ld.ctx, file.binary, terms)
		if err != nil {
			return err
		}
		l.module, l.running, l.since = module, file, time.Now()
	}
	l.options = options
	return nil
}

// pruneCache removes the machine code of modules that have left the chain.
func (ld *loader) pruneCache(s *snapshot) {
	entries, _ := os.ReadDir(ld.cacheDir)
	for _, entry := range entries {
		if !slices.ContainsFunc(s.links, func(l *link) bool { return entry.Name() == l.running.sum || entry.Name() == l.triedFile }) {
			_ = os.RemoveAll(filepath.Join(ld.cacheDir, entry.Name()))
		}
	}
}

// logChanges tells the operator what a reload did, and reports whether it did anything.
func logChanges(log *slog.Logger, before, after *snapshot) (changed bool) {
	if after.directory != nil && fmt.Sprint(after.directory) != fmt.Sprint(before.directory) {
		log.Error("The plugins directory cannot be used", "error", after.directory)
	}
	for _, l := range after.links {
		if old := before.find(l.name); l != old {
			changed = true
			l.logState(log.With("policy", l.name))
		}
	}
	for _, l := range before.links {
		if after.find(l.name) == nil {
			changed = true
			log.Info("Policy removed", "policy", l.name)
		}
	}
	return changed
}

func (l *link) logState(log *slog.Logger) {
	switch l.state {
	case StateActive:
		log.Info("Policy loaded", "mode", l.options.Mode, "sha256", l.running.sum)
	case StateStale:
		log.Error("Policy not replaced; the former version stays in force", "error", l.problem)
	case StateRejected:
		log.Error("Policy not loaded; the chain is unchanged", "error", l.problem)
	case StateFailed:
		log.Error("Policy not loaded; its on-failure applies to every connection", "mode", l.options.Mode, "on-failure", l.options.OnFailure, "error", l.problem)
	}
}
