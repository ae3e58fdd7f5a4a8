package sdk

import (
	"iter"
	"maps"
	"slices"

	"github.com/postern-project/postern/sdk/wire"
)

const (
	tagLabelKey   wire.Tag = 1
	tagLabelValue wire.Tag = 2
)

// Labels is an immutable set of Kubernetes labels. The zero value is empty, and
// equal sets compare equal with ==. It is held in its wire form, so a request
// costs the same however many labels a policy does not read.
type Labels struct{ records string }

// NewLabels returns the labels in m.
func NewLabels(m map[string]string) Labels {
	var b []byte
	for _, key := range slices.Sorted(maps.Keys(m)) {
		b = wire.Append(wire.Append(b, tagLabelKey, key), tagLabelValue, m[key])
	}
	return Labels{string(b)}
}

// All yields each key and value, in key order.
func (l Labels) All() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for records := wire.NewReader(l.records); records.Next(); {
			if key := records.Value(); !records.Next() || !yield(key, records.Value()) {
				return
			}
		}
	}
}

// Lookup returns the value of key and whether it is there.
func (l Labels) Lookup(key string) (string, bool) {
	for rest := l.records; ; {
		keySize := wire.Size(rest)
		valueSize := wire.Size(rest[keySize:])
		if valueSize == 0 {
			return "", false
		}
		if rest[wire.HeaderSize:keySize] == key {
			return rest[keySize+wire.HeaderSize : keySize+valueSize], true
		}
		rest = rest[keySize+valueSize:]
	}
}

// Get returns the value of key, or "".
func (l Labels) Get(key string) string {
	value, _ := l.Lookup(key)
	return value
}

// Has reports whether key is there.
func (l Labels) Has(key string) bool {
	_, ok := l.Lookup(key)
	return ok
}

// Contains reports whether every label of want is in l, with the same value.
func (l Labels) Contains(want Labels) bool {
	for key, value := range want.All() {
		if got, ok := l.Lookup(key); !ok || got != value {
			return false
		}
	}
	return true
}

// String returns "key=value,key=value", which is also a selector for the set.
func (l Labels) String() string {
	text := ""
	for key, value := range l.All() {
		if text != "" {
			text += ","
		}
		text += key + "=" + value
	}
	return text
}
