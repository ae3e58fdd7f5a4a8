package sandbox

import "github.com/tetratelabs/wazero/experimental"

// memory is an instance's linear memory. wazero's own limit would not tell
// afterwards that the module had run into it.
type memory struct {
	limit   uint64
	bytes   []byte
	refused bool // during the current call
}

func (m *memory) Allocate(_, _ uint64) experimental.LinearMemory { return m }

func (m *memory) Reallocate(size uint64) []byte {
	if size > m.limit {
		m.refused = true
		return nil
	}
	if size > uint64(cap(m.bytes)) {
		m.bytes = append(make([]byte, 0, min(size+size/2, m.limit)), m.bytes...)
	}
	m.bytes = m.bytes[:size]
	return m.bytes
}

func (m *memory) Free() { m.bytes = nil }
