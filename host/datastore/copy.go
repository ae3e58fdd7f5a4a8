package datastore

import (
	"context"
	"io"
)

// A Database is a consistent view of the member's database. Writes go on while it is open.
type Database interface {
	io.WriterTo
	Size() int64
}

// WithDatabase calls use with the member's database. It holds every write that was
// acknowledged before the call, unless there is no quorum to confirm that; a
// copy is then needed more than ever, so current is false and use still runs.
func (s *Store) WithDatabase(ctx context.Context, use func(db Database, current bool) error) error {
	m, err := s.started()
	if err != nil {
		return err
	}
	confirming, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	current := read(confirming, m.client) == nil
	m.database.RLock()
	defer m.database.RUnlock()
	if err := context.Cause(m.instance.Load().alive); err != nil {
		return err
	}
	view := m.instance.Load().Server.Backend().Snapshot()
	defer view.Close()
	return use(view, current)
}
