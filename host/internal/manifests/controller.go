package manifests

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/etcdlease"
	"github.com/postern-project/postern/host/mirror"
)

const (
	// scanEvery is also how long a file must stay the same before it counts as written.
	scanEvery = 2 * time.Second
	// maxPostponed is how many scans the other files wait for one that is being written, since an object may be moving to it.
	maxPostponed = 3
	lockPrefix   = "/postern/manifests-lock"
	maxRetry     = time.Minute
)

type controller struct {
	dir     string
	disable []string
	servers Servers
	log     *slog.Logger
	etcd    *clientv3.Client
	stored  *mirror.Map[record]
	api     api

	// These belong to run.
	listing *listing // nil before the first scan
	files   map[string]*file
	// removals are the attempts to delete the objects of disabled files.
	removals map[string]*attempts
	faults   map[string]*fault

	items atomic.Pointer[[]health.Item]
}

// attempts spaces out the work on one path while it fails.
type attempts struct {
	err   error
	pause time.Duration
	next  time.Time
}

func (a *attempts) due() bool { return !time.Now().Before(a.next) }

func (a *attempts) ended(err error) {
	if err == nil {
		*a = attempts{}
		return
	}
	a.err, a.pause = err, min(max(2*a.pause, time.Second), maxRetry)
	a.next = time.Now().Add(a.pause)
}

// A file is this server's copy, as long as it stays the same.
type file struct {
	attempts

	info fs.FileInfo
	// changing counts the scans in a row that found it different.
	changing int
	// version has no hash until the file has been read, and while unreadable is set.
	version
	unreadable error
	// pending has the objects that are still to be applied, by index, and is nil before the first attempt.
	pending []int
	applied bool
}

func (*controller) Name() string { return "manifests" }

func (c *controller) Register(r *controllers.Registry) error {
	c.api.client = r.Client()
	c.files, c.removals, c.faults = map[string]*file{}, map[string]*attempts{}, map[string]*fault{}
	// Here, so that it is there by the time that the server says it is ready.
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		c.log.Warn("Cannot make the folder of manifests", "error", err)
	}
	return r.Go(c.run)
}

func (c *controller) run(ctx context.Context) {
	revision, err := c.stored.Load(ctx)
	if err != nil {
		return
	}
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() { c.stored.Follow(ctx, revision) })
	for running := true; running; running = background.Pause(ctx, scanEvery) {
		if !c.look() {
			continue
		}
		known := records{}
		for _, r := range c.stored.Values() {
			known[r.Path] = r
		}
		if c.plan(known).any() {
			// The datastore's own checks say why it does not answer.
			if err := c.locked(ctx, func(ctx context.Context) error { return c.work(ctx, known) }); err != nil {
				c.log.Debug("Manifests wait for their lock or their records", "error", err)
			}
		}
		if ctx.Err() == nil {
			c.publish(ctx, known)
		}
	}
}

// look brings files up to date, and reports whether the folder is ready to be applied.
func (c *controller) look() (ready bool) {
	first := c.listing == nil
	c.listing, ready = scan(c.dir), true
	maps.DeleteFunc(c.files, func(path string, _ *file) bool { return c.listing.files[path] == nil })
	for path, info := range c.listing.files {
		f := c.files[path]
		switch {
		case f != nil && unchanged(f.info, info):
			f.changing = 0
		case f != nil:
			*f = file{info: info, changing: f.changing + 1}
		default:
			f = &file{info: info, changing: 1}
			if c.files[path] = f; first && time.Since(info.ModTime()) > scanEvery {
				f.changing = 0
			}
		}
		switch {
		case !c.wanted(path):
			*f = file{info: info, changing: f.changing}
		case f.changing > 0:
			ready = ready && f.changing > maxPostponed
		case f.hash == "" && f.due():
			_, _ = c.read(path, f)
		}
	}
	return ready
}

func (c *controller) wanted(path string) bool {
	return !c.listing.skipped[path] && !disables(c.disable, path)
}

var errChanged = errors.New("it changed while it was read")

// read keeps only the hash, since a thousand files may be large.
func (c *controller) read(path string, f *file) (manifest, error) {
	full := filepath.Join(c.dir, path)
	m, err := load(full, path)
	if info, statErr := os.Stat(full); statErr != nil || !unchanged(f.info, info) {
		return manifest{}, errChanged
	}
	if m.hash != f.hash {
		f.pending, f.applied = nil, false
	}
	if f.version, f.unreadable = (version{m.hash, f.info.ModTime()}), err; err != nil {
		f.ended(err)
	}
	return m, err
}

// A plan has the paths that need work, each list in order.
type plan struct{ apply, disable, enable, removed, forget []string }

func (p plan) any() bool {
	return len(p.apply)+len(p.disable)+len(p.enable)+len(p.removed)+len(p.forget) > 0
}

func (c *controller) plan(known records) (p plan) {
	self, live := c.servers.Self(), c.servers.Live()
	for _, path := range slices.Sorted(maps.Keys(c.files)) {
		switch f, r := c.files[path], known[path]; {
		case f.hash == "":
		case r.admits(self, f.version, live) != nil:
			f.attempts, f.pending, f.applied = attempts{}, nil, false
		case f.due() && (!f.applied || r.Path != "" && r.Hash != f.hash):
			p.apply = append(p.apply, path)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(known)) {
		switch r := known[path]; {
		case disables(c.disable, path):
			if tried := c.removals[path]; (r.DisabledBy == "" || len(r.Objects) > 0) && (tried == nil || tried.due()) {
				p.disable = append(p.disable, path)
			}
		case r.DisabledBy == self:
			p.enable = append(p.enable, path)
		case slices.Contains(r.Servers, self) && c.listing.lacks(path):
			p.removed = append(p.removed, path)
		case !r.Removed.IsZero() && time.Since(r.Removed) > forgetAfter:
			p.forget = append(p.forget, path)
		}
	}
	return p
}

// locked runs work unless another server is at it. Work's context ends if the lock is lost.
func (c *controller) locked(ctx context.Context, work func(context.Context) error) error {
	lease, err := etcdlease.Hold(ctx, c.etcd)
	if err != nil {
		return err
	}
	defer lease.Close()
	if err := concurrency.NewMutex(lease.Session, lockPrefix).TryLock(lease.Ctx()); err != nil {
		return err
	}
	return work(lease.Ctx())
}
