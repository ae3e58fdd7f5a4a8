package routes

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/postern-project/postern/sdk"
)

var (
	sharedNames  = recent[string]{seed: maphash.MakeSeed()}
	sharedLabels = recent[sdk.Labels]{seed: maphash.MakeSeed()}
)

// recent lets equal values share their memory, as the labels of replicas do. It
// remembers a fixed number and forgets on collision. Package unique would be
// exact, but costs 200 bytes for each value that has no equal.
type recent[T comparable] struct {
	seed  maphash.Seed
	slots [1 << 14]atomic.Pointer[T]
}

func (r *recent[T]) share(value T) T {
	slot := &r.slots[maphash.Comparable(r.seed, value)%uint64(len(r.slots))]
	if held := slot.Load(); held != nil && *held == value {
		return *held
	}
	slot.Store(new(value))
	return value
}
