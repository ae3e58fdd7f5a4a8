//go:build linux

package egress

import (
	"io"
	"net"
	"testing"

	"github.com/postern-project/postern/sdk"
)

func TestALocalTargetIsAnsweredWhateverThePoliciesSay(t *testing.T) {
	w := newWorld(t)
	w.policy = always(sdk.Deny("nothing may pass"))
	s := serve(t, w)
	listener := s.proxy.Listen("192.0.2.8:443")
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.WriteString(conn, "hello")
			_ = conn.Close()
		}
	}()
	for target, want := range map[string]string{"192.0.2.8:443": established + "hello", "192.0.2.8:80": "HTTP/1.1 403"} {
		client, err := net.Dial("unix", s.socket)
		if err != nil {
			t.Fatal(err)
		}
		_, _ = io.WriteString(client, "CONNECT "+target+" HTTP/1.1\r\n\r\n")
		got := make([]byte, len(want))
		if _, err := io.ReadFull(client, got); string(got) != want {
			t.Errorf("%s answers %q, %v", target, got, err)
		}
		_ = client.Close()
	}
	if dials := w.takeDials(); len(dials) > 0 {
		t.Errorf("dialled %v", dials)
	}
}
