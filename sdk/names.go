package sdk

import (
	"iter"
	"slices"

	"github.com/postern-project/postern/sdk/wire"
)

// Names is an immutable set of names. Like [Labels], it is held in its wire
// form, and equal sets compare equal with ==.
type Names struct{ records string }

// NewNames returns the set of these names.
func NewNames(names ...string) Names {
	var b []byte
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		b = wire.Append(b, tagName, name)
	}
	return Names{string(b)}
}

// All yields the names in order.
func (n Names) All() iter.Seq[string] {
	return func(yield func(string) bool) {
		for records := wire.NewReader(n.records); records.Next(); {
			if records.Tag == tagName && !yield(records.Value()) {
				return
			}
		}
	}
}

// Has reports whether name is in the set.
func (n Names) Has(name string) bool {
	for held := range n.All() {
		if held == name {
			return true
		}
	}
	return false
}
