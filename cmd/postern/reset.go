//go:build linux

package main

import (
	"context"
	"errors"
	"log/slog"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

// resetCluster runs before a managed server starts. If done, the server must exit instead.
func resetCluster(_ context.Context, cfg *config.Config, _ datadir.Dir, _ *slog.Logger) (done bool, err error) {
	if cfg.ClusterReset {
		return true, errors.New("this build cannot reset a cluster")
	}
	return false, nil
}
