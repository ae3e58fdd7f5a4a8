package transport

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"path/filepath"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	konnectivity "sigs.k8s.io/apiserver-network-proxy/konnectivity-client/pkg/client"

	"github.com/postern-project/postern/host/unixsock"
)

// serve returns the API server's own client of a server that dials with dial.
func serve(t *testing.T, dial Dial) (konnectivity.Tunnel, *grpc.Server) {
	path := filepath.Join(t.TempDir(), "grpc.sock")
	listener, err := unixsock.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	server := NewGRPCServer(dial)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	tunnel, err := konnectivity.CreateSingleUseGrpcTunnelWithContext(t.Context(), t.Context(), "passthrough:///socket", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return unixsock.Dial(ctx, path) }))
	if err != nil {
		t.Fatal(err)
	}
	return tunnel, server
}

// connect returns the client's end of a connection whose far end is run by far.
func connect(t *testing.T, far func(net.Conn)) (net.Conn, *grpc.Server) {
	tunnel, server := serve(t, func(context.Context, string) (io.ReadWriteCloser, error) {
		near, other := net.Pipe()
		go far(other)
		return near, nil
	})
	conn, err := tunnel.DialContext(t.Context(), "tcp", "pod:80")
	if err != nil {
		t.Fatal(err)
	}
	return conn, server
}

func TestBytesArriveWholeBothWaysAtOnce(t *testing.T) {
	sent := make([]byte, 8<<20)
	_, _ = rand.Read(sent)
	conn, _ := connect(t, func(far net.Conn) {
		_, _ = io.CopyN(far, far, int64(len(sent)))
		_ = far.Close()
	})
	go func() { _, _ = io.Copy(conn, io.LimitReader(bytes.NewReader(sent), int64(len(sent)))) }()
	if echoed, err := io.ReadAll(conn); err != nil || !bytes.Equal(echoed, sent) {
		t.Errorf("%d of %d bytes came back, error %v", len(echoed), len(sent), err)
	}
}

func TestADestinationMaySpeakFirstAndLeave(t *testing.T) {
	conn, _ := connect(t, func(far net.Conn) {
		_, _ = io.WriteString(far, "banner")
		_ = far.Close()
	})
	if have, err := io.ReadAll(conn); string(have) != "banner" {
		t.Errorf("have %q, %v", have, err)
	}
}

func TestWhatWasWrittenBeforeACloseArrives(t *testing.T) {
	received := make(chan []byte)
	conn, _ := connect(t, func(far net.Conn) {
		all, _ := io.ReadAll(far)
		received <- all
	})
	_, _ = io.WriteString(conn, "last words")
	_ = conn.Close()
	if have := <-received; string(have) != "last words" {
		t.Errorf("have %q", have)
	}
}

func TestAStopFreesAConnectionWhoseDestinationDoesNotRead(t *testing.T) {
	stalled := make(chan net.Conn)
	conn, server := connect(t, func(far net.Conn) {
		_, _ = far.Read(make([]byte, 1))
		stalled <- far
	})
	_, _ = io.WriteString(conn, "more than one byte")
	far := <-stalled
	server.Stop()
	if _, err := far.Write([]byte{0}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("the destination's write: %v", err)
	}
}

func TestAFailureReachesTheClientInItsWords(t *testing.T) {
	const words = "502 Bad Gateway: no agent"
	tunnel, _ := serve(t, func(context.Context, string) (io.ReadWriteCloser, error) { return nil, errors.New(words) })
	if _, err := tunnel.DialContext(t.Context(), "tcp", "pod:80"); err == nil || err.Error() != words {
		t.Errorf("have %v", err)
	}
}

func TestAClientThatGivesUpEndsTheDial(t *testing.T) {
	waiting, giveUp := context.WithCancel(t.Context())
	ended := make(chan struct{})
	tunnel, _ := serve(t, func(ctx context.Context, _ string) (io.ReadWriteCloser, error) {
		giveUp()
		<-ctx.Done()
		close(ended)
		return nil, ctx.Err()
	})
	if _, err := tunnel.DialContext(waiting, "tcp", "pod:80"); err == nil {
		t.Fatal("it connected")
	}
	<-ended
}
