package policy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/policy/internal/artifact"
	"github.com/postern-project/postern/host/policy/internal/store"
	"github.com/postern-project/postern/host/policy/sandbox"
)

// The admin routes for installed modules. An attached server has none of them.
const (
	InstallPath  = "/v1/policies/install"
	RollbackPath = "/v1/policies/rollback"
	RemovePath   = "/v1/policies/remove"
	HistoryPath  = "/v1/policies/history"
)

const (
	// maxInstallRequest holds the largest module and the largest settings, as JSON.
	maxInstallRequest = 40 << 20
	changeTimeout     = 3 * time.Minute
	// rolloutWait is how long a change waits to hear that the other servers have acted on it.
	rolloutWait = 30 * time.Second
)

var installableName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

// InstallOptions names the options that can be stored with a module.
func InstallOptions() []string {
	return []string{"mode", "on-failure", "timeout", "memory-limit", "existing", "settings"}
}

// InstallRequest is the body of a call to InstallPath.
type InstallRequest struct {
	Name     string   `json:"name"`
	Artifact Artifact `json:"artifact"`
	// Options replace those of the version in force, one by one. An empty text drops one.
	Options map[string]string `json:"options,omitempty"`
}

// RollbackRequest is the body of a call to RollbackPath.
type RollbackRequest struct {
	Name string `json:"name"`
	To   int    `json:"to,omitempty"` // zero is the version before the one in force
}

// RemoveRequest is the body of a call to RemovePath.
type RemoveRequest struct {
	Name  string `json:"name"`
	Purge bool   `json:"purge,omitempty"` // the history too
}

// HistoryRequest is the body of a call to HistoryPath, which returns the versions oldest first.
type HistoryRequest struct {
	Name string `json:"name,omitempty"` // empty is every module
}

// Version is one step in the history of an installed module.
type Version struct {
	Name    string    `json:"name"`
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Server  string    `json:"server"`
	Current bool      `json:"current"`
	Removed bool      `json:"removed,omitempty"`
	// RollbackTo is the version that this one brought back.
	RollbackTo int    `json:"rollbackTo,omitempty"`
	SHA256     string `json:"sha256,omitempty"`
	From       string `json:"from,omitempty"`
	// Options hold a hash in the place of the settings, which may be secret.
	Options map[string]string `json:"options,omitempty"`
}

func newVersion(name string, v store.Version, current bool) Version {
	return Version{name, v.Number, v.Time, v.Server, current, v.Removed, v.RollbackTo, v.SHA256, v.From, v.Options}
}

// Rollout is the outcome of an install, a rollback or a removal.
type Rollout struct {
	Version

	// Unchanged is set if this version was in force already.
	Unchanged bool            `json:"unchanged,omitempty"`
	Servers   []ServerRollout `json:"servers"`
}

// ServerRollout says what one server made of a change.
type ServerRollout struct {
	Server string `json:"server"`
	// Answered is false if it has not acted on the change yet.
	Answered bool `json:"answered"`
	// Problem is why it refused the change.
	Problem string `json:"problem,omitempty"`
}

func (c *cluster) install(ctx context.Context, in InstallRequest) (Rollout, error) {
	if !installableName.MatchString(in.Name) || strings.HasSuffix(in.Name, extension) {
		return Rollout{}, fmt.Errorf("%q cannot name a policy; give --name up to 64 letters, digits, dots and dashes, without .wasm", in.Name)
	}
	return c.change(ctx, in.Name, func(ctx context.Context, change *store.Change) (store.Version, error) {
		last := change.History.Last()
		former, err := c.read(ctx, last)
		if err != nil {
			return last, err
		}
		stored := artifact.Stored{Artifact: in.Artifact, Options: map[string]string{}}
		maps.Copy(stored.Options, former.options)
		maps.Copy(stored.Options, in.Options)
		maps.DeleteFunc(stored.Options, func(name, text string) bool { return text == "" || !slices.Contains(InstallOptions(), name) })
		module := newContent(in.Artifact, nil)
		if err := c.chain.try(in.Name, installed{module: module, options: stored.Options}); err != nil {
			return last, err
		}
		encoded := stored.Encode()
		v := store.Version{Server: c.servers.Self(), SHA256: module.sum, From: module.From, Options: maps.Clone(stored.Options), ID: store.ID(encoded), StoredBytes: len(encoded)}
		if settings, given := v.Options["settings"]; given {
			v.Options["settings"] = "sha256:" + short(sandbox.Sum([]byte(settings)))
		}
		if v.ID == last.ID && former.module.err == nil {
			return last, nil
		}
		return change.Append(ctx, v, encoded)
	})
}

func (c *cluster) rollback(ctx context.Context, in RollbackRequest) (Rollout, error) {
	return c.change(ctx, in.Name, func(ctx context.Context, change *store.Change) (store.Version, error) {
		v, err := rollbackTarget(change.History, in.To)
		if err != nil || v.Number == change.History.Last().Number {
			return v, err
		}
		former, err := c.read(ctx, v)
		if err == nil {
			err = c.chain.try(in.Name, former)
		}
		if err != nil {
			return v, err
		}
		v.Server, v.RollbackTo = c.servers.Self(), v.Number
		return change.Append(ctx, v, nil)
	})
}

func rollbackTarget(h store.History, to int) (store.Version, error) {
	for _, v := range slices.Backward(h.Versions) {
		if !v.Removed && (v.Number == to || to == 0 && v.Number < h.Last().Number) {
			return v, nil
		}
	}
	switch {
	case len(h.Versions) == 0:
		return store.Version{}, notInstalled(h.Name)
	case to == 0:
		return store.Version{}, fmt.Errorf("%s has no earlier version; postern policy rm removes it", h.Name)
	}
	return store.Version{}, fmt.Errorf("%s has no module as version %d; postern policy history lists the last %d", h.Name, to, store.KeptVersions)
}

func notInstalled(name string) error {
	return fmt.Errorf("no policy named %q is installed; postern policy history lists those that are, and a file or a source is changed on each server", name)
}

func (c *cluster) remove(ctx context.Context, in RemoveRequest) (Rollout, error) {
	return c.change(ctx, in.Name, func(ctx context.Context, change *store.Change) (store.Version, error) {
		removal := store.Version{Server: c.servers.Self(), Removed: true}
		options, listed := c.chain.loader.live.Current().Policies[in.Name]
		switch last := change.History.Last(); {
		case last.Number == 0:
			return last, notInstalled(in.Name)
		case in.Purge && listed && options.Source == "":
			return last, fmt.Errorf("policies still lists %s, which would then count as missing and fail every connection; remove that entry on every server first, or leave out --purge", in.Name)
		case in.Purge:
			return removal, change.Purge(ctx)
		case last.Removed:
			return last, nil
		}
		return change.Append(ctx, removal, nil)
	})
}

// change runs write with the sole right to write, and waits for the servers to act on the version that it returns.
func (c *cluster) change(ctx context.Context, name string, write func(context.Context, *store.Change) (store.Version, error)) (Rollout, error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	change, err := c.store.Change(ctx, name)
	if err != nil {
		return Rollout{}, fmt.Errorf("%w; nothing has changed", err)
	}
	v, err := write(ctx, change)
	change.Close()
	if err != nil {
		return Rollout{}, err
	}
	rollout := Rollout{Version: newVersion(name, v, true), Unchanged: v.Number == change.History.Last().Number}
	if !rollout.Unchanged {
		c.log.Info("Installed policy changed", "policy", name, "version", v.Number, "removed", v.Removed, "sha256", v.SHA256)
	}
	waiting, stop := context.WithTimeout(ctx, rolloutWait)
	defer stop()
	for {
		rollout.Servers = c.answers(name, v)
		if !slices.ContainsFunc(rollout.Servers, func(s ServerRollout) bool { return !s.Answered }) || !background.Pause(waiting, 50*time.Millisecond) {
			return rollout, nil
		}
	}
}

func (c *cluster) answers(name string, v store.Version) (answers []ServerRollout) {
	reports := c.Reports()
	reports[c.servers.Self()] = c.chain.Report()
	for _, server := range slices.Sorted(maps.Keys(reports)) {
		answer := ServerRollout{Server: server}
		// A later change may have overtaken this one. A purge has the number zero.
		if r := reports[server]; r != nil && (r.Installed[name] == v.Number || v.Number > 0 && r.Installed[name] > v.Number) {
			answer.Answered, answer.Problem = true, r.Modules[name].Problem
		}
		answers = append(answers, answer)
	}
	return answers
}

func (c *cluster) history(_ context.Context, in HistoryRequest) (versions []Version, err error) {
	// From the copy in memory, which answers without a quorum.
	for _, h := range c.store.Histories.Values() {
		for _, v := range h.Versions {
			if in.Name == "" || in.Name == h.Name {
				versions = append(versions, newVersion(h.Name, v, v.Number == h.Last().Number))
			}
		}
	}
	if in.Name != "" && versions == nil {
		return nil, notInstalled(in.Name)
	}
	return versions, nil
}

// try loads a module as this server would once it is installed.
func (c *Chain) try(name string, candidate installed) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.snapshot()
	if err != nil {
		return err
	}
	c.loader.pruneCache(s) // refused modules must not pile up there
	module, options := candidate.resolve(configured(c.loader.live.Current(), name))
	if err := c.loader.try(name, module, options); errors.Is(err, sandbox.ErrSettings) {
		return fmt.Errorf("policy %s is refused, and nothing has changed: %w; give it others with --settings", name, err)
	} else if err != nil {
		return fmt.Errorf("policy %s is refused, and nothing has changed: %w", name, err)
	}
	return nil
}
