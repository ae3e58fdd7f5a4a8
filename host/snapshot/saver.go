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

	"github.com/postern-project/postern/host/background"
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
	saving   chan struct{} // holds a value during a save
	saved    func()        // called after each local save; set before the first

	lastSuccess *prometheus.GaugeVec
	failures    *prometheus.CounterVec

	mu      sync.Mutex // guards the rest
	newest  time.Time  // of the local snapshots; zero if there is none
	failure error      // of the latest scheduled snapshot
}

// NewSaver checks the settings, so that a mistake shows at start and not at the first snapshot.
func NewSaver(cfg *config.Config, dir datadir.Dir, store *datastore.Store, metrics prometheus.Registerer, log *slog.Logger) (*Saver, error) {
	s := &Saver{store: store, dir: dir, settings: SettingsOf(cfg), log: log, saving: make(chan struct{}, 1), saved: func() {}}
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

// Save takes a snapshot by hand. No schedule ever prunes it. If the upload fails, the local file stays.
func (s *Saver) Save(ctx context.Context, settings Settings, send func(Event)) error {
	settings.Node = s.settings.Node
	return s.save(ctx, settings, false, send)
}

func (s *Saver) save(ctx context.Context, settings Settings, scheduled bool, send func(Event)) error {
	if !s.store.Embedded() {
		return datastore.ErrExternal
	}
	if _, _, ok := parseName(fileName(settings.series(), time.Now())); !ok {
		return fmt.Errorf("%.80q cannot start a snapshot's name; use no slash, and no dot at the start", settings.EtcdSnapshotName)
	}
	archive, err := NewArchive(settings)
	if err != nil {
		return err
	}
	select {
	case s.saving <- struct{}{}:
		defer func() { <-s.saving }()
	case <-ctx.Done():
		return ctx.Err()
	}
	report := func(p etcdfile.Progress) { send(Event{Progress: &p}) }
	// stored records the outcome at one destination. Old snapshots go only once the new one is safe there.
	stored := func(p destination, label string, file File, err error) error {
		if err != nil {
			s.failures.WithLabelValues(label).Inc()
			return err
		}
		s.lastSuccess.WithLabelValues(label).SetToCurrentTime()
		s.log.Info("Saved a snapshot", "location", file.Location, "bytes", file.Size)
		if send(Event{Saved: &file}); scheduled {
			_, err = archive.prune(ctx, p, file.Name)
		}
		return err
	}
	mark := !scheduled && settings.series() == s.settings.series()
	file, err := s.saveLocally(ctx, archive, mark, send, report)
	localErr := stored(archive.local, "local", file, err)
	if err != nil || archive.remote == nil {
		return localErr
	}
	uploaded, err := archive.remote.upload(ctx, archive.local.path(file.Name), file, !scheduled, report)
	if err != nil {
		err = fmt.Errorf("%w; the snapshot is kept at %s", err, file.Location)
	}
	return errors.Join(localErr, stored(archive.remote, "s3", uploaded, err))
}

func (s *Saver) saveLocally(ctx context.Context, archive *Archive, markOnDemand bool, send func(Event), report etcdfile.Reporter) (file File, err error) {
	defer func() {
		if err != nil {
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

// Run takes the scheduled snapshots until ctx ends.
func (s *Saver) Run(ctx context.Context) {
	if s.schedule == nil {
		return
	}
	for due := s.schedule.Next(time.Now()); !due.IsZero(); {
		// Short waits follow the wall clock through a suspend or a correction.
		if !background.Pause(ctx, min(time.Until(due.Round(0)), time.Minute)) {
			return
		}
		if time.Now().Before(due.Round(0)) {
			continue
		}
		err := s.save(ctx, s.settings, true, func(Event) {})
		if err != nil && ctx.Err() == nil {
			s.log.Error("A scheduled snapshot failed", "error", err)
		}
		s.mu.Lock()
		s.failure = err
		s.mu.Unlock()
		due = s.schedule.Next(time.Now())
	}
}

func (s *Saver) latest() (newest time.Time, failure error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.newest, s.failure
}

// Report says when the last snapshot was taken, or why the last scheduled one failed.
func (s *Saver) Report(context.Context) []health.Item {
	if !s.store.Embedded() {
		return nil
	}
	newest, failure := s.latest()
	item := health.Item{Name: "latest", Detail: "none yet", Healthy: failure == nil}
	if failure != nil {
		item.Detail = failure.Error()
	} else if !newest.IsZero() {
		item.Detail = newest.Format(time.RFC3339)
	}
	return []health.Item{item}
}
