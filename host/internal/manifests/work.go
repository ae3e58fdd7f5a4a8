package manifests

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/postern-project/postern/host/mirror"
)

// failingTurn is how long a file may spend on objects that fail, as behind a webhook that hangs, before the next file's turn.
const failingTurn = 5 * time.Second

// A pass is the work under one hold of the lock.
type pass struct {
	*controller

	known     records
	revisions map[string]int64
}

// work leaves known as it is in etcd. What goes wrong with one file stays with that file.
func (c *controller) work(ctx context.Context, known records) error {
	entries, _, err := c.stored.FetchAll(ctx)
	if err != nil {
		return err
	}
	clear(known)
	p := pass{c, known, map[string]int64{}}
	for path, entry := range entries {
		known[path], p.revisions[path] = entry.Value, entry.Revision
	}
	if err := p.tidy(ctx, c.plan(known)); err != nil {
		return err
	}
	todo := c.plan(known)
	// Nothing is deleted before all is applied, since an object may have moved to a later file.
	complete := map[string][]ref{}
	for _, path := range todo.apply {
		if objects, err := p.apply(ctx, path); err == nil {
			complete[path] = objects
		} else if !errors.Is(err, errChanged) {
			c.files[path].ended(err)
		}
	}
	for _, path := range todo.apply {
		if objects, ok := complete[path]; ok {
			p.finish(ctx, path, objects)
		}
	}
	for _, path := range todo.disable {
		p.remove(ctx, path)
	}
	return nil
}

func (p pass) save(ctx context.Context, r record) error {
	err := p.stored.Swap(ctx, r.Path, p.revisions[r.Path], r)
	var saved mirror.Entry[record]
	if err == nil {
		saved, err = p.stored.Fetch(ctx, r.Path)
	}
	if err != nil {
		return fmt.Errorf("cannot record it in the datastore: %w", err)
	}
	p.known[r.Path], p.revisions[r.Path] = saved.Value, saved.Revision
	return nil
}

// tidy makes the changes that touch no object.
func (p pass) tidy(ctx context.Context, todo plan) (err error) {
	for _, path := range todo.enable {
		err = errors.Join(err, p.save(ctx, record{Path: path, Objects: p.known[path].Objects, Removed: time.Now()}))
	}
	for _, path := range todo.removed {
		err = errors.Join(err, p.save(ctx, p.known[path].removedFrom(p.servers.Self(), time.Now())))
	}
	for _, path := range todo.forget {
		err = errors.Join(err, p.stored.Delete(ctx, path, p.revisions[path]))
		delete(p.known, path)
		delete(p.revisions, path)
	}
	return err
}

// apply returns the file's objects once each of them has been applied.
func (p pass) apply(ctx context.Context, path string) ([]ref, error) {
	f := p.files[path]
	m, err := p.read(path, f)
	if err != nil {
		return nil, err
	}
	objects, all := make([]ref, len(m.objects)), make([]int, len(m.objects))
	for i, o := range m.objects {
		objects[i], all[i] = o.ref(), i
	}
	r := p.known[path]
	if f.pending == nil || r.Hash != f.hash {
		f.pending, f.applied = all, false
		r.Path = path
		if err := p.save(ctx, r.applying(p.servers.Self(), f.version, objects)); err != nil {
			f.pending = nil
			return nil, err
		}
	}
	// An object that fails goes to the back, so each gets its turn: one of them may be the webhook's own.
	api, first := p.api.afresh(), len(objects)
	var failing time.Duration
	for left := len(f.pending); left > 0 && failing < failingTurn && ctx.Err() == nil; left-- {
		i, began := f.pending[0], time.Now()
		f.pending = f.pending[1:]
		if refusal := api.apply(ctx, path, m.objects[i]); refusal != nil {
			f.pending, failing = append(f.pending, i), failing+time.Since(began)
			if i < first {
				first, err = i, fmt.Errorf("%s:%d: %s: %w", path, m.objects[i].line, objects[i], refusal)
			}
		}
	}
	if len(f.pending) > 1 && err != nil {
		err = fmt.Errorf("%w (%d of its %d objects are not applied)", err, len(f.pending), len(objects))
	}
	return objects, cmp.Or(ctx.Err(), err)
}

// finish deletes what was taken out of a file whose objects are all applied.
func (p pass) finish(ctx context.Context, path string, objects []ref) {
	f := p.files[path]
	deleted, err := p.prune(ctx, p.known[path], objects)
	if f.ended(err); err != nil {
		return
	}
	f.applied = true
	p.log.Info("Applied a manifest", "file", path, "objects", len(objects), "deleted", deleted)
	p.event(ctx, path, corev1.EventTypeNormal, "AppliedManifest", fmt.Sprintf("Applied %s: objects %d, deleted %d", path, len(objects), deleted))
	// It may be what the others lacked.
	for _, other := range p.files {
		if other.unreadable == nil {
			other.next = time.Time{}
		}
	}
}

// remove deletes the objects of a disabled file.
func (p pass) remove(ctx context.Context, path string) {
	r := record{Path: path, Modified: p.known[path].Modified, DisabledBy: p.servers.Self(), Objects: p.known[path].Objects}
	deleted, err := 0, p.save(ctx, r)
	if err == nil {
		deleted, err = p.prune(ctx, r, nil)
	}
	if err != nil {
		p.removals[path] = cmp.Or(p.removals[path], &attempts{})
		p.removals[path].ended(err)
		return
	}
	delete(p.removals, path)
	p.log.Info("Deleted the objects of a disabled manifest", "file", path, "deleted", deleted)
	p.event(ctx, path, corev1.EventTypeNormal, "DisabledManifest", fmt.Sprintf("Disabled %s: deleted %d", path, deleted))
}

// prune deletes the record's objects that are not among keep, last first.
func (p pass) prune(ctx context.Context, r record, keep []ref) (count int, err error) {
	stale := without(r.Objects, keep)
	if len(stale) == 0 {
		return 0, nil
	}
	api, wanted := p.api.afresh(), append(p.known.wantedBesides(r.Path), keep...)
	var failing time.Duration
	var failed, untried []ref
	for _, object := range slices.Backward(stale) {
		if failing >= failingTurn {
			untried = append(untried, object)
			continue
		}
		began := time.Now()
		deleted, refusal := api.delete(ctx, object, wanted)
		if refusal != nil {
			failed, failing, err = append(failed, object), failing+time.Since(began), cmp.Or(err, refusal)
		} else if deleted {
			count++
		}
	}
	r.Objects = slices.Concat(failed, untried, keep)
	return count, cmp.Or(err, p.save(ctx, r))
}
