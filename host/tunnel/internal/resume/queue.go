package resume

import (
	"sync/atomic"

	"github.com/postern-project/postern/host/socket"
)

const (
	// blockSize is that of a TLS record.
	blockSize = 16 << 10
	// A Conn may always keep ownBytes. It keeps more only while its Budget holds less than sharedBytes.
	ownBytes    = 1 << 20
	sharedBytes = 256 << 20
)

var blocks = socket.NewPool(blockSize)

// Budget counts the unacknowledged bytes of all of a process's Conns.
type Budget struct{ kept atomic.Int64 }

// Kept returns that count.
func (b *Budget) Kept() int64 { return b.kept.Load() }

// queue holds the bytes from offset start to offset end. An empty one holds no memory.
type queue struct {
	budget     *Budget
	blocks     []*socket.Buffer
	first      uint64 // the offset at which blocks[0] begins
	start, end uint64
}

func (q *queue) len() int { return int(q.end - q.start) }

func (q *queue) overBudget() bool { return q.len() >= ownBytes && q.budget.Kept() >= sharedBytes }

func (q *queue) add(p []byte) {
	q.budget.kept.Add(int64(len(p)))
	for len(p) > 0 {
		at := (q.end - q.first) % blockSize
		if at == 0 {
			q.blocks = append(q.blocks, blocks.Get())
		}
		n := copy(q.blocks[len(q.blocks)-1].Bytes[at:], p)
		p, q.end = p[n:], q.end+uint64(n)
	}
}

// appendTo adds the bytes between two offsets to pieces, without copying them.
func (q *queue) appendTo(pieces [][]byte, from, to uint64) [][]byte {
	for from < to {
		piece := q.blocks[(from-q.first)/blockSize].Bytes[(from-q.first)%blockSize:]
		piece = piece[:min(uint64(len(piece)), to-from)]
		pieces, from = append(pieces, piece), from+uint64(len(piece))
	}
	return pieces
}

// dropBefore frees what lies before offset.
func (q *queue) dropBefore(offset uint64) {
	offset = min(max(offset, q.start), q.end)
	q.budget.kept.Add(-int64(offset - q.start))
	q.start = offset
	for len(q.blocks) > 0 && (q.first+blockSize <= offset || offset == q.end) {
		q.blocks[0].Release()
		q.blocks, q.first = q.blocks[1:], q.first+blockSize
	}
	if len(q.blocks) == 0 {
		q.blocks, q.first = nil, offset
	}
}
