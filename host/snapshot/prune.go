package snapshot

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"time"
)

// errUnchecked means that a snapshot may be whole or damaged.
var errUnchecked = errors.New("the snapshot has not been checked")

// Prune removes the oldest of this server's snapshots of the configured name, down to the
// retention. Damaged ones do not count: as many whole ones stay, if there are that many.
func (a *Archive) Prune(ctx context.Context) (deleted []File, err error) {
	for _, p := range a.destinations() {
		removed, pruneErr := a.prune(ctx, p, "")
		deleted, err = append(deleted, removed...), errors.Join(err, pruneErr)
	}
	return deleted, errors.Join(err, a.noSecret)
}

// prune with the name of a scheduled snapshot just saved spares it, and all that were saved by hand.
func (a *Archive) prune(ctx context.Context, p destination, scheduled string) ([]File, error) {
	keep := a.settings.EtcdSnapshotRetention
	if p != destination(a.local) {
		keep = a.settings.s3Retention()
	}
	if keep <= 0 {
		return nil, nil
	}
	files, err := p.list(ctx)
	if err != nil {
		return nil, err
	}
	series := slices.DeleteFunc(inSeries(files, a.settings.series()), func(file File) (byHand bool) {
		if scheduled != "" && err == nil {
			byHand, err = p.onDemand(ctx, file.Name)
		}
		return byHand
	})
	if err != nil {
		return nil, err
	}
	old, err := expendable(series, keep, scheduled, func(name string) (bool, error) {
		if name == scheduled {
			return true, nil
		}
		if p == destination(a.local) {
			return a.checked.whole(ctx, a.local, name)
		}
		whole, err := a.remote.whole(ctx, name)
		// A schedule downloads nothing, since the link may be slow: checked uploads soon outnumber the others.
		if errors.Is(err, errUnchecked) && scheduled == "" {
			return a.downloadsWhole(ctx, name)
		}
		return whole, err
	})
	if err != nil {
		return nil, err
	}
	return removeAll(ctx, p, old)
}

// checkedFiles spares a frequent schedule with a long retention from reading every snapshot each time.
type checkedFiles map[fileVersion]time.Time

type fileVersion struct {
	path           string
	size, modified int64
}

// recheckAfter bounds how long a file that rots in place is taken for whole.
const recheckAfter = 24 * time.Hour

func (c checkedFiles) whole(ctx context.Context, d directory, name string) (bool, error) {
	info, err := os.Stat(d.path(name))
	if err != nil || c == nil {
		return d.whole(ctx, name)
	}
	maps.DeleteFunc(c, func(_ fileVersion, at time.Time) bool { return time.Since(at) > recheckAfter })
	version := fileVersion{d.path(name), info.Size(), info.ModTime().UnixNano()}
	if _, ok := c[version]; ok {
		return true, nil
	}
	whole, err := d.whole(ctx, name)
	if whole {
		c[version] = time.Now()
	}
	return whole, err
}

// expendable is the surplus of a series, less what is needed for keep whole snapshots to remain.
func expendable(series []File, keep int, fresh string, isWhole func(name string) (bool, error)) ([]File, error) {
	old := surplus(series, keep, fresh)
	newestFirst := slices.DeleteFunc(slices.Clone(series), func(f File) bool { return slices.Contains(old, f) })
	newestFirst = slices.Concat(old, newestFirst)
	slices.Reverse(newestFirst)
	for _, file := range newestFirst {
		if keep == 0 || len(old) == 0 {
			break
		}
		whole, err := isWhole(file.Name)
		if err != nil && !errors.Is(err, errUnchecked) {
			return nil, err
		}
		if whole {
			keep--
		}
		if whole || err != nil {
			old = slices.DeleteFunc(old, func(f File) bool { return f == file })
		}
	}
	return old, nil
}
