package policy

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/policy/internal/artifact"
)

// firstFetchWait is how long a start waits for a module that it has no copy of.
const firstFetchWait = 10 * time.Second

var errFetching = errors.New("it is still being fetched from its source")

// sources fetches the modules that have a source, in the background, so that no
// registry can hold up a change to the chain. It keeps the last one that loaded.
type sources struct {
	dir    string // of the kept copies; empty keeps none
	log    *slog.Logger
	byName map[string]*source
}

type source struct {
	reference config.PolicySource
	kept      content // from the disk, or last written there; zero if there is none
	cancel    context.CancelFunc
	tried     chan struct{} // closed after the first attempt

	mu     sync.Mutex
	latest content
}

// update follows the configuration. With refresh, it asks the registries again about references that it knows.
func (s *sources) update(ctx context.Context, policies map[string]config.Policy, refresh bool) {
	for name, src := range s.byName {
		if policies[name].Source != src.reference {
			src.cancel()
			delete(s.byName, name)
		}
	}
	for name, options := range policies {
		src := s.byName[name]
		switch {
		case options.Source == "" || src != nil && !refresh:
			continue
		case src != nil:
			src.cancel()
		default:
			src = &source{reference: options.Source, kept: s.read(name, options.Source), latest: content{err: errFetching}}
			if s.byName[name] = src; src.kept.sum != "" {
				src.latest = src.kept
			}
		}
		fetching, cancel := context.WithCancel(ctx)
		src.cancel, src.tried = cancel, make(chan struct{})
		go src.fetch(fetching, s.log.With("policy", name), src.tried)
	}
}

// fetch tries until it succeeds. A failure does not displace a module that it has.
func (src *source) fetch(ctx context.Context, log *slog.Logger, tried chan struct{}) {
	markTried := sync.OnceFunc(func() { close(tried) })
	pace := retry.Policy{Pause: time.Second, MaxPause: time.Minute, Log: log, Warning: "Cannot fetch a policy; trying again"}
	_, _ = retry.Until(ctx, pace, func() (struct{}, error) {
		defer markTried()
		fetched, err := artifact.Pull(ctx, src.reference)
		src.mu.Lock()
		defer src.mu.Unlock()
		if ctx.Err() == nil && (err == nil || src.latest.err != nil) {
			src.latest = newContent(fetched, err)
		}
		return struct{}{}, err
	})
}

// await waits until each module without a kept copy has been asked for once, or with all, each module.
func (s *sources) await(ctx context.Context, limit time.Duration, all bool) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for _, src := range s.byName {
		if all || src.kept.sum == "" {
			select {
			case <-src.tried:
			case <-ctx.Done():
			}
		}
	}
}

// content prefers the kept copy at start, so that a bad module in the registry leaves a good one running.
func (src *source) content(start bool) content {
	if start && src.kept.sum != "" {
		return src.kept
	}
	src.mu.Lock()
	defer src.mu.Unlock()
	return src.latest
}

func (s *sources) path(name string) string { return filepath.Join(s.dir, name+".gz") }

func (s *sources) read(name string, reference config.PolicySource) content {
	if s.dir == "" {
		return content{}
	}
	encoded, _ := os.ReadFile(s.path(name))
	stored, err := artifact.Decode(encoded)
	if err != nil || stored.Options["source"] != string(reference) {
		return content{}
	}
	return newContent(stored.Artifact, nil)
}

// keep writes the copy of a module that has loaded.
func (s *sources) keep(e *entry) {
	src := s.byName[e.name]
	if s.dir == "" || e.state != StateActive || e.running.origin != OriginSource {
		return
	}
	src.kept = e.running
	stored := artifact.Stored{Artifact: e.running.Artifact, Options: map[string]string{"source": string(src.reference)}}
	if err := errors.Join(os.MkdirAll(s.dir, 0o700), atomicfile.Write(s.path(e.name), stored.Encode(), 0o600)); err != nil {
		s.log.Warn("Cannot keep a copy of a policy; the next start will need its registry", "policy", e.name, "error", err)
	}
}
