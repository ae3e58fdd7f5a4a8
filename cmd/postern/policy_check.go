package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/sandbox"
)

// checkedPolicy leaves out the module's own settings, which may hold secrets.
type checkedPolicy struct {
	Name        string            `json:"name"`
	Mode        config.PolicyMode `json:"mode"`
	OnFailure   config.OnFailure  `json:"onFailure"`
	Timeout     string            `json:"timeout"`
	MemoryLimit int64             `json:"memoryLimit"`
	SHA256      string            `json:"sha256,omitempty"` // the pin
	Origin      policy.Origin     `json:"origin,omitempty"` // empty if it was not loaded
}

// checkPolicies loads a server's modules, and adds a warning to cfg for each that it cannot find but that may be installed.
func checkPolicies(cmd *cobra.Command, cfg *config.Config) ([]checkedPolicy, error) {
	policies := []checkedPolicy{}
	if cfg.Role != config.RoleServer {
		return policies, nil
	}
	var cache sandbox.Options
	defer useTempCache(&cache)()
	modules, err := policy.Check(cmd.Context(), cfg, cache.CacheDir)
	for _, m := range modules {
		switch {
		case m.Unknown:
			cfg.Warnings = append(cfg.Warnings, fmt.Sprintf("policy %s is not checked: it has no file in %s, and no running server says that it is installed; if it is not, it counts as failed", m.Name, cfg.PluginsDir))
		case m.Err != nil:
			err = errors.Join(err, errors.New(plaintext.Line(fmt.Sprintf("policy %s: %v", m.Name, m.Err), 2*maxCellSize)))
		}
		o := m.Options
		policies = append(policies, checkedPolicy{m.Name, o.Mode, o.OnFailure, o.Timeout.String(), o.MemoryLimit, o.SHA256, m.Origin})
	}
	return policies, err
}
