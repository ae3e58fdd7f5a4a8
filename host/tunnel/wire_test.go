package tunnel

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/postern-project/postern/host/socket"
)

func TestBatchThatTheKernelTakesInPartsArrivesWhole(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer listener.Close()
	near, err := net.Dial("tcp", listener.Addr().String())
	check(err)
	defer near.Close()
	far, err := listener.Accept()
	check(err)
	defer far.Close()

	b, noise := &batcher{Socket: socket.New(near)}, rand.NewChaCha8([32]byte{})
	var sent bytes.Buffer
	// Nothing reads yet, so at last even refill's tries run out.
	for {
		b.gather()
		_, err := io.CopyN(io.MultiWriter(b, &sent), noise, laneBatch)
		if check(err); !b.trySend() {
			if b.refill(); b.sent < laneBatch {
				break
			}
		}
		check(b.flush())
	}
	flushed := make(chan error, 1)
	go func() { flushed <- errors.Join(b.flush(), b.CloseWrite()) }()
	got, err := io.ReadAll(far)
	if check(errors.Join(err, <-flushed)); !bytes.Equal(got, sent.Bytes()) {
		t.Errorf("got %d bytes that differ from the %d sent", len(got), sent.Len())
	}
}
