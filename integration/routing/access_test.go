//go:build linux

package routing_test

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const nobody = 65534

func (s site) socketIsPrivate(t *testing.T) {
	for path, want := range map[string]fs.FileMode{s.EgressSocket(): 0o600, filepath.Dir(s.EgressSocket()): 0o700} {
		info, err := os.Stat(path)
		must(t, err)
		if info.Mode().Perm() != want {
			t.Errorf("%s has mode %v, want %v", path, info.Mode().Perm(), want)
		}
	}
	t.Run("another user is refused", func(t *testing.T) {
		lab.NeedRoot(t)
		// The socket itself must refuse, since egress-socket may name a directory that is open to all.
		open, err := os.MkdirTemp(s.Host.Dir, "")
		must(t, errors.Join(err, os.Chmod(open, 0o755), os.Link(s.EgressSocket(), filepath.Join(open, "egress"))))
		control, err := new(net.ListenConfig).Listen(t.Context(), "unix", filepath.Join(open, "control"))
		must(t, errors.Join(err, os.Chmod(filepath.Join(open, "control"), 0o666)))
		defer control.Close()
		if err := dialAsNobody(t.Context(), open, "control"); err != nil {
			t.Fatalf("a socket that is open to all: %v", err)
		}
		if err := dialAsNobody(t.Context(), open, "egress"); !errors.Is(err, fs.ErrPermission) {
			t.Errorf("the egress socket: got %v, want permission denied", err)
		}
	})
}

// dialAsNobody changes one thread, which ends with its goroutine.
func dialAsNobody(ctx context.Context, dir, name string) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Chdir(dir), unix.Setfsgid(nobody), unix.Setfsuid(nobody))
		if err == nil {
			var conn net.Conn
			if conn, err = new(net.Dialer).DialContext(ctx, "unix", name); err == nil {
				err = conn.Close()
			}
		}
		result <- err
	}()
	return <-result
}

func (s site) publicPortIsNoProxy(t *testing.T) {
	var calls atomic.Int32
	target := at(s.web.Status.PodIP, 7001)
	s.a.Serve(t, target, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { calls.Add(1) }))
	stranger := s.lab.Host(t, "stranger")
	token := "Basic " + base64.StdEncoding.EncodeToString([]byte("server:"+lab.Token))
	log := s.Log().FromNow()
	for name, protocol := range map[string]string{"without TLS": "", "to the API server": "http/1.1", "to the supervisor": "postern"} {
		for _, request := range []string{"CONNECT " + target, "GET http://" + target + "/"} {
			conn, err := stranger.DialContext(t.Context(), "tcp", s.Host.Address(6443))
			must(t, err)
			if protocol != "" {
				conn = tls.Client(conn, &tls.Config{InsecureSkipVerify: true, NextProtos: []string{protocol, "http/1.1"}})
			}
			_, err = fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: %s\r\nAuthorization: %s\r\nProxy-Authorization: %[3]s\r\n\r\n", request, target, token)
			must(t, err)
			err = traffic.Answer(conn)
			if _, refused := errors.AsType[*traffic.Refusal](err); err == nil || protocol != "" && !refused {
				t.Errorf("%s %s: got %v, want a refusal", request, name, err)
			}
			_ = conn.Close()
		}
	}
	if calls.Load() != 0 || len(log.Lines("egress proxy dialing")) > 0 {
		t.Errorf("the pod was dialled for a stranger:\n%s", log)
	}
	if _, err := s.fetch(target); err != nil || calls.Load() != 1 {
		t.Errorf("through the egress socket the pod counted %d calls: %v", calls.Load(), err)
	}
}
