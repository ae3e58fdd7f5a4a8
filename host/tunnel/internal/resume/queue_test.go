package resume

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/postern-project/postern/host/socket"
)

func TestQueueHoldsTheSameBytesWhetherCopiedOrAdopted(t *testing.T) {
	pool := socket.NewPool(3 * blockSize)
	for seed := range uint64(50) {
		random, noise := rand.New(rand.NewPCG(seed, 0)), rand.NewChaCha8([32]byte{byte(seed)})
		q, adopted := queue{budget: &Budget{}}, 0
		var all []byte
		for range 100 {
			buf := pool.Get()
			buf.Bytes = buf.Bytes[:random.IntN(cap(buf.Bytes)+1)]
			_, _ = noise.Read(buf.Bytes)
			if all = append(all, buf.Bytes...); random.IntN(2) == 0 && q.adopt(buf) {
				adopted++
			} else {
				q.add(buf.Bytes)
				buf.Release()
			}
			q.dropBefore(q.start + random.Uint64N(3*blockSize))
			from := q.start + random.Uint64N(q.end-q.start+1)
			to := from + random.Uint64N(q.end-from+1)
			if !bytes.Equal(bytes.Join(q.appendTo(nil, from, to), nil), all[from:to]) || q.budget.Kept() != int64(len(all))-int64(q.start) {
				t.Fatalf("seed %d: bytes %d to %d differ, or the budget's %d is not the %d kept", seed, from, to, q.budget.Kept(), q.len())
			}
		}
		if q.dropBefore(q.end); q.blocks != nil || adopted == 0 {
			t.Errorf("seed %d: %d blocks are left, and %d buffers were adopted", seed, len(q.blocks), adopted)
		}
	}
}

func TestQueueWastesABoundedAmountOnHalfEmptyBuffers(t *testing.T) {
	pool, q := socket.NewPool(maxFrame), queue{budget: &Budget{}}
	filled := func(n int) *socket.Buffer {
		buf := pool.Get()
		buf.Bytes = buf.Bytes[:n]
		return buf
	}
	if q.adopt(filled(maxFrame/2 - 1)) {
		t.Error("it adopts a buffer that is less than half full")
	}
	for q.len() <= adoptedBytes && q.adopt(filled(maxFrame/2)) {
	}
	if q.len() != adoptedBytes {
		t.Errorf("it adopted %d bytes", q.len())
	}
}
