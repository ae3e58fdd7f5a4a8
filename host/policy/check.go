package policy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/policy/internal/artifact"
	"github.com/postern-project/postern/host/policy/internal/store"
)

const (
	// installedPath returns the installed modules themselves, for Check.
	installedPath = "/v1/policies/installed"
	askTimeout    = 30 * time.Second
)

type installedModule struct {
	Version store.Version   `json:"version"`
	Stored  artifact.Stored `json:"stored"`
}

func (c *cluster) installedModules(ctx context.Context, _ struct{}) (map[string]installedModule, error) {
	all, err := c.readAll(ctx, nil)
	modules := map[string]installedModule{}
	for name, i := range all {
		modules[name] = installedModule{i.Version, artifact.Stored{Artifact: i.module.Artifact, Options: i.options}}
	}
	return modules, err
}

// Checked is the outcome of loading one module.
type Checked struct {
	Name    string
	Origin  Origin
	SHA256  string
	Options config.Policy
	Err     error
	// Unknown is set if the module was not found, but may be installed: no server runs that could say.
	Unknown bool
}

// Check loads each custom module that a server with cfg would, with its
// settings. It asks the server that runs on the data directory, if one does, for the
// installed ones. It writes nothing there, and keeps compiled code in cacheDir.
func Check(ctx context.Context, cfg *config.Config, cacheDir string) (checked []Checked, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	dir, log := datadir.Dir(cfg.DataDir), slog.New(slog.DiscardHandler)
	ld := loader{ctx: ctx, cacheDir: cacheDir, log: log, installed: map[string]installed{}}
	ld.sources = sources{dir: sourcesDir(dir), log: log, byName: map[string]*source{}}
	if ld.keys, err = artifact.ReadKeys(cfg.PolicyKeys); err != nil {
		return nil, err
	}
	if err := ld.scan(cfg); err != nil {
		return nil, fmt.Errorf("plugins-dir: %w", err)
	}
	var noServer error
	if !cfg.Attached() {
		var modules map[string]installedModule
		asking, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		modules, noServer = admin.Call[struct{}, map[string]installedModule](asking, admin.NewClient(admin.Find(dir)), installedPath, struct{}{})
		for name, m := range modules {
			ld.installed[name] = installed{m.Version, newContent(m.Stored.Artifact, nil), m.Stored.Options}
		}
	}
	ld.sources.update(ctx, cfg.Policies, false)
	ld.sources.await(ctx, artifact.Timeout, true)
	for _, name := range ld.names(cfg) {
		module, options := ld.resolve(cfg, name, false)
		_, missing := errors.AsType[missingError](module.err)
		checked = append(checked, Checked{name, module.origin, module.sum, options, ld.try(name, module, options), missing && noServer != nil})
	}
	return checked, nil
}

func sourcesDir(dir datadir.Dir) string { return dir.Path("server", "policy-sources") }
