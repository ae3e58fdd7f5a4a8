package policy

import (
	"context"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// pollInterval catches what notifications miss: a directory that appears
	// later, the target of a symlink, a network file system.
	pollInterval = time.Second
	// settleTime lets a copy finish before its file is judged.
	settleTime = 50 * time.Millisecond
)

// Watch loads the chain and keeps it up to date until ctx ends, and then closes it.
func (c *Chain) Watch(ctx context.Context) {
	defer c.Close()
	context.AfterFunc(ctx, c.cancel)
	dir := c.loader.live.Current().PluginsDir
	watcher, err := fsnotify.NewWatcher()
	var events <-chan fsnotify.Event
	var watchErrors <-chan error
	if err == nil {
		defer watcher.Close()
		events, watchErrors = watcher.Events, watcher.Errors
	}
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	settled := time.NewTimer(0)
	defer settled.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-events:
			settled.Reset(settleTime)
			continue
		case err := <-watchErrors:
			c.log.Debug("A change in the plugins directory may have gone unnoticed", "error", err)
		case <-poll.C:
		case <-settled.C:
		}
		if watcher != nil {
			_ = watcher.Add(dir) // it may be absent; polling covers that
		}
		c.reload(false)
	}
}
