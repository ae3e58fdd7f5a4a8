package resume

import (
	"sort"
	"sync/atomic"

	"github.com/postern-project/postern/host/socket"
)

const (
	// blockSize is that of a TLS record.
	blockSize = 16 << 10
	// A Conn may always keep ownBytes. It keeps more only while its Budget holds less than sharedBytes.
	ownBytes    = 1 << 20
	sharedBytes = 256 << 20
	// Adopted buffers may be half empty, so none is adopted while the Budget holds adoptedBytes.
	adoptedBytes = 16 << 20
)

var blocks = socket.NewPool(blockSize)

// Budget counts the unacknowledged bytes of all of a process's Conns.
type Budget struct{ kept atomic.Int64 }

// Kept returns that count.
func (b *Budget) Kept() int64 { return b.kept.Load() }

// A block holds the bytes from offset start on.
type block struct {
	*socket.Buffer

	start uint64
}

func (b block) end() uint64 { return b.start + uint64(len(b.Bytes)) }

// queue holds the bytes from offset start to offset end. An empty one holds no memory.
type queue struct {
	budget     *Budget
	blocks     []block
	start, end uint64
}

func (q *queue) len() int { return int(q.end - q.start) }

func (q *queue) overBudget() bool { return q.len() >= ownBytes && q.budget.Kept() >= sharedBytes }

func (q *queue) add(p []byte) {
	q.budget.kept.Add(int64(len(p)))
	for len(p) > 0 {
		if n := len(q.blocks); n == 0 || len(q.blocks[n-1].Bytes) == cap(q.blocks[n-1].Bytes) {
			empty := blocks.Get()
			empty.Bytes = empty.Bytes[:0]
			q.blocks = append(q.blocks, block{empty, q.end})
		}
		last := q.blocks[len(q.blocks)-1]
		n := min(len(p), cap(last.Bytes)-len(last.Bytes))
		last.Bytes = append(last.Bytes, p[:n]...)
		p, q.end = p[n:], q.end+uint64(n)
	}
}

// adopt is add without the copy. If it reports true, the queue releases buf.
func (q *queue) adopt(buf *socket.Buffer) bool {
	if len(buf.Bytes) < cap(buf.Bytes)/2 || q.budget.Kept() >= adoptedBytes {
		return false
	}
	q.budget.kept.Add(int64(len(buf.Bytes)))
	q.blocks = append(q.blocks, block{buf, q.end})
	q.end += uint64(len(buf.Bytes))
	return true
}

// appendTo adds the bytes between two offsets to pieces, without copying them.
func (q *queue) appendTo(pieces [][]byte, from, to uint64) [][]byte {
	for i := sort.Search(len(q.blocks), func(i int) bool { return q.blocks[i].end() > from }); from < to; i++ {
		b := q.blocks[i]
		until := min(b.end(), to)
		pieces, from = append(pieces, b.Bytes[from-b.start:until-b.start]), until
	}
	return pieces
}

// dropBefore frees what lies before offset.
func (q *queue) dropBefore(offset uint64) {
	offset = min(max(offset, q.start), q.end)
	q.budget.kept.Add(-int64(offset - q.start))
	q.start = offset
	for len(q.blocks) > 0 && q.blocks[0].end() <= offset {
		q.blocks[0].Release()
		q.blocks[0], q.blocks = block{}, q.blocks[1:]
	}
	if len(q.blocks) == 0 {
		q.blocks = nil
	}
}
