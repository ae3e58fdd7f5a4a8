package unixsock

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestListenIsPrivateAtAnyPathLength(t *testing.T) {
	for _, dir := range []string{"short", strings.Repeat("d", 2*MaxPath)} {
		path := filepath.Join(t.TempDir(), dir, "s")
		listener, err := Listen(path)
		if err != nil {
			t.Fatal(err)
		}
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("socket is %v, %v; want mode 0600", info, err)
		}
		if _, err := Listen(path); err == nil || !strings.Contains(err.Error(), "in use") {
			t.Errorf("second Listen: %v; want it refused", err)
		}
		_ = listener.Close()
		if _, err := os.Stat(path); err == nil {
			t.Error("Close left the socket")
		}
	}
}

func TestListenReplacesOnlyADeadSocket(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	dead, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	dead.SetUnlinkOnClose(false)
	_ = dead.Close()
	listener, err := Listen(path)
	if err != nil {
		t.Fatalf("over a dead socket: %v", err)
	}
	_ = listener.Close()

	if err := os.WriteFile(path, []byte("data"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Listen(path); err == nil || !strings.Contains(err.Error(), "no socket") {
		t.Errorf("over a file: %v; want it refused", err)
	}
}
