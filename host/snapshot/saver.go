package snapshot

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/robfig/cron/v3"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/etcdfile"
	"github.com/postern-project/postern/host/health"
)

// etcdReserve is what a save leaves free on etcd's own disk: room for two files of its log.
const etcdReserve = 128 << 20

// A Saver takes this server's snapshots, one at a time.
type Saver struct {
	store    *datastore.Store
	dir      datadir.Dir
	settings Settings
	schedule cron.Schedule // nil if there are no scheduled snapshots
	log      *slog.Logger
	saving   chan struct{}               // holds a value during a save
	checked  checkedFiles                // used during a save
	saved    func()                      // called after each local save; set before the first
	api      typedcorev1.CoreV1Interface // reads etcd-s3-config-secret; nil outside a server

	lastSuccess *prometheus.GaugeVec
	failures    *prometheus.CounterVec

	mu           sync.Mutex // guards the rest
	newest       time.Time  // of the local snapshots; zero if there is none
	scheduledErr error      // of the latest scheduled snapshot
	onDemandErr  error      // of the latest one by hand, until a later save has done what that could not
}

// NewSaver checks the settings, so that a mistake shows at start and not at the first snapshot.
func NewSaver(cfg *config.Config, dir datadir.Dir, store *datastore.Store, metrics prometheus.Registerer, log *slog.Logger) (*Saver, error) {
	s := &Saver{store: store, dir: dir, settings: SettingsOf(cfg), log: log, saving: make(chan struct{}, 1), saved: func() {}, checked: checkedFiles{}}
	s.lastSuccess = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "postern_snapshot_last_success_timestamp_seconds", Help: "When this server last stored a snapshot.",
	}, []string{"location"})
	s.failures = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "postern_snapshot_failures_total", Help: "Snapshots that this server could not store.",
	}, []string{"location"})
	if !store.Embedded() {
		if cfg.EtcdS3 || cfg.IsSet("etcd-snapshot-schedule-cron") {
			log.Warn("No snapshots are taken of an external etcd; back it up with etcd's own tools")
		}
		return s, nil
	}
	archive, err := NewArchive(s.settings)
	if err != nil {
		return nil, err
	}
	if !cfg.EtcdDisableSnapshots {
		if s.schedule, err = cron.ParseStandard(cfg.EtcdSnapshotScheduleCron); err != nil {
			return nil, fmt.Errorf("etcd-snapshot-schedule-cron: %w", err)
		}
	}
	files, _ := archive.local.list(context.Background()) // an unusable directory must not stop the cluster; a save reports it
	for _, series := range []string{s.settings.series(), s.settings.ByHand().series()} {
		if own := inSeries(files, series); len(own) > 0 && own[len(own)-1].Created.After(s.newest) {
			s.newest = own[len(own)-1].Created
		}
	}
	s.lastSuccess.WithLabelValues("local").Set(float64(max(s.newest.Unix(), 0)))
	s.failures.WithLabelValues("local")
	if cfg.EtcdS3 {
		s.failures.WithLabelValues("s3")
	}
	return s, errors.Join(metrics.Register(s.lastSuccess), metrics.Register(s.failures))
}

// Event is one step of a save. One field is set.
type Event struct {
	Progress *etcdfile.Progress `json:"progress,omitempty"`
	Saved    *File              `json:"saved,omitempty"`
	Warning  string             `json:"warning,omitempty"`
}

// A job is one snapshot on its way to the directory and to S3.
type job struct {
	settings  Settings
	scheduled bool
	send      func(Event)
	file      File // zero until it is in the directory
}

// uploadError is the failure of a job whose local file is whole.
type uploadError struct{ error }

func (e uploadError) Unwrap() error { return e.error }

// Save takes a snapshot by hand. No schedule ever prunes it. If the upload fails, the local file stays.
func (s *Saver) Save(ctx context.Context, settings Settings, send func(Event)) error {
	settings.Node = s.settings.Node
	if !s.store.Embedded() {
		return datastore.ErrExternal
	}
	if _, _, ok := parseName(fileName(settings.series(), time.Now())); !ok {
		return fmt.Errorf("%.80q cannot start a snapshot's name; use no slash, and no dot at the start", settings.EtcdSnapshotName)
	}
	if _, err := NewArchive(settings); err != nil {
		return err
	}
	return s.attempt(ctx, &job{settings: settings, send: send})
}

// attempt does what is left of a job, and records the outcome for the log and the status.
func (s *Saver) attempt(ctx context.Context, j *job) error {
	select {
	case s.saving <- struct{}{}:
		defer func() { <-s.saving }()
	case <-ctx.Done():
		return ctx.Err()
	}
	err := s.save(ctx, j)
	if ctx.Err() != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if j.scheduled {
		s.scheduledErr = err
	}
	switch {
	case err != nil && j.scheduled:
		s.log.Error("A scheduled snapshot failed", "error", err)
	case err != nil:
		s.log.Error("An on-demand snapshot failed", "error", err)
		s.onDemandErr = err
	case j.scheduled || j.settings.EtcdS3 || !errors.As(s.onDemandErr, &uploadError{}):
		s.onDemandErr = nil
	}
	return err
}

func (s *Saver) save(ctx context.Context, j *job) error {
	archive := &Archive{settings: j.settings, local: directory(j.settings.EtcdSnapshotDir), checked: s.checked}
	report := func(p etcdfile.Progress) { j.send(Event{Progress: &p}) }
	// stored records the outcome at one destination. Old snapshots go only once the new one is safe there.
	stored := func(p destination, label string, file File, err error) error {
		if err != nil {
			s.failures.WithLabelValues(label).Inc()
			return err
		}
		s.lastSuccess.WithLabelValues(label).SetToCurrentTime()
		s.log.Info("Saved a snapshot", "location", file.Location, "bytes", file.Size)
		if j.send(Event{Saved: &file}); j.scheduled {
			_, err = archive.prune(ctx, p, file.Name)
		}
		return err
	}
	var err, localErr error
	if j.file.Name == "" {
		mark := !j.scheduled && j.settings.series() == s.settings.series()
		j.file, err = s.saveLocally(ctx, archive, mark, j.send, report)
		localErr = stored(archive.local, "local", j.file, err)
	}
	if err != nil || !j.settings.EtcdS3 {
		return localErr
	}
	// Only now, so that no fault of S3's settings costs the local snapshot.
	var uploaded File
	if archive.settings, err = s.readSecret(ctx, j.settings).withSecret(); err == nil {
		archive.remote, err = newBucket(archive.settings)
	}
	if err == nil {
		uploaded, err = archive.remote.upload(ctx, archive.local.path(j.file.Name), j.file, !j.scheduled, report)
	}
	if err != nil {
		err = uploadError{fmt.Errorf("%w; the snapshot is kept at %s", err, j.file.Location)}
	}
	return errors.Join(localErr, stored(archive.remote, "s3", uploaded, err))
}

func (s *Saver) saveLocally(ctx context.Context, archive *Archive, markOnDemand bool, send func(Event), report etcdfile.Reporter) (file File, err error) {
	defer func() {
		if errors.As(err, new(*etcdfile.PageError)) {
			err = fmt.Errorf("no snapshot was saved, since %s is damaged: %w; earlier snapshots are kept. "+
				"If other servers run, replace this one; otherwise restore a snapshot (docs/recovery.md)", etcdfile.DatabasePath(s.dir.Etcd()), err)
		} else if err != nil {
			err = fmt.Errorf("save a snapshot in %s: %w", archive.local, err)
		}
	}()
	partialFile, err := archive.local.begin(archive.settings)
	if err != nil {
		return file, err
	}
	defer partialFile.discard()
	err = s.store.WithDatabase(ctx, func(db datastore.Database, current bool) error {
		if !current {
			const warning = "etcd has no quorum, so this snapshot may lack writes that other servers have"
			s.log.Warn(warning)
			send(Event{Warning: warning})
		}
		if err := etcdfile.NeedSpace(string(archive.local), s.spaceNeeded(archive.settings, db.Size())); err != nil {
			return err
		}
		return partialFile.fill(ctx, db, report)
	})
	if err != nil {
		return file, err
	}
	if file, err = partialFile.publish(ctx, markOnDemand, report); err != nil {
		return file, err
	}
	s.mu.Lock()
	s.newest = file.Created
	s.mu.Unlock()
	s.saved()
	return file, nil
}

// spaceNeeded is the free space that a save asks for. On etcd's own disk it assumes the worst, since filling that stops the cluster.
func (s *Saver) spaceNeeded(settings Settings, size int64) int64 {
	switch {
	case device(settings.EtcdSnapshotDir) == device(s.dir.Etcd()):
		return size + etcdReserve
	case settings.EtcdSnapshotCompress:
		return 0
	}
	return size
}

func device(path string) uint64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return uint64(info.Sys().(*syscall.Stat_t).Dev) //nolint:unconvert // its type differs among systems
}

func (s *Saver) latest() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.newest
}

// Report says when the last snapshot was taken, or why the last scheduled one failed, and why one by hand did.
func (s *Saver) Report(context.Context) []health.Item {
	if !s.store.Embedded() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	items := []health.Item{{Name: "latest", Detail: "none yet", Healthy: s.scheduledErr == nil}}
	if s.scheduledErr != nil {
		items[0].Detail = s.scheduledErr.Error()
	} else if !s.newest.IsZero() {
		items[0].Detail = s.newest.Format(time.RFC3339)
	}
	if s.onDemandErr != nil {
		items = append(items, health.Item{Name: onDemandName, Detail: s.onDemandErr.Error()})
	}
	return items
}
