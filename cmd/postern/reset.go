//go:build linux

package main

import (
	"context"
	"log/slog"
	"os"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/recovery"
)

// resetCluster runs before a managed server starts. If done, the server must exit instead.
func resetCluster(ctx context.Context, cfg *config.Config, dir datadir.Dir, log *slog.Logger) (done bool, err error) {
	bar := newProgressBar(os.Stderr)
	defer bar.clear()
	return recovery.Run(ctx, cfg, dir, log, bar.show)
}
