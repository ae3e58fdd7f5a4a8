package datastore

import "context"

// Deprecated: use Generation.
type Lineage = Generation

// Deprecated: use OfflineMember.
type Seat = OfflineMember

// Deprecated: use NewOfflineMember.
var NewSeat = NewOfflineMember

// Deprecated: use Initialize.
func (m *OfflineMember) Found(ctx context.Context, etcdDir string, prefixes ...string) error {
	return m.Initialize(ctx, etcdDir, prefixes...)
}
