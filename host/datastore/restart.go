package datastore

import (
	"context"
	"errors"
	"fmt"
)

// ReloadAuthorities restarts the embedded member if the CAs that it should trust are not those that it
// started with: etcd rereads its certificates, but never its CA files. The server's other parts run on.
func (s *Store) ReloadAuthorities(ctx context.Context) error {
	m, err := s.started()
	if errors.Is(err, ErrExternal) {
		return nil
	}
	if err != nil {
		return err
	}
	ctx, cancel := endingWith(ctx, s.life)
	defer cancel()
	done := make(chan struct{})
	select {
	case m.reloads <- done:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// supervise runs a started member. It returns why the server must stop, or ctx's cause.
func (m *member) supervise(ctx context.Context) error {
	for {
		done, err := m.superviseInstance(ctx)
		if done == nil {
			return err
		}
		if err := m.restart(ctx); err != nil {
			return fmt.Errorf("restart etcd with the new CAs: %w", err)
		}
		close(done)
	}
}

func (m *member) restart(ctx context.Context) error {
	m.log.Info("Restarting etcd, so that it reads its CAs again")
	// A snapshot that is being saved ends first.
	m.database.Lock()
	err := m.instance.Load().close(ctx)
	m.database.Unlock()
	if err != nil {
		return err
	}
	return m.run(ctx)
}
