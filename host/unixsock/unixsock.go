// Package unixsock opens Unix sockets that only their owner can reach.
package unixsock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
)

// MaxPath is the longest path that the kernel takes as a socket address.
// Listen and Dial cope with longer ones; other programs do not.
const MaxPath = 107

// Listen binds path with mode 0600. It replaces a socket that a dead process
// left, but never a live one or another kind of file. Close removes it.
func Listen(path string) (net.Listener, error) {
	l, err := listen(path)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on socket %s: %w", path, err)
	}
	return l, nil
}

func listen(path string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if err := removeStale(path); err != nil {
		return nil, err
	}
	address, release, err := shorten(path)
	if err != nil {
		return nil, err
	}
	defer release()
	// Linux gives the file the socket's mode, so it is never open to others, even for a moment.
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = syscall.Fchmod(int(fd), 0o600) })
	}}
	bound, err := config.Listen(context.Background(), "unix", address)
	if err != nil {
		return nil, err
	}
	l := &listener{UnixListener: bound.(*net.UnixListener), path: path}
	l.SetUnlinkOnClose(false)
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func removeStale(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if info.Mode().Type() != fs.ModeSocket {
		return errors.New("a file that is no socket is in the way; move it, or choose another path")
	}
	conn, err := Dial(context.Background(), path)
	if err == nil {
		_ = conn.Close()
		return errors.New("it is in use by another process; stop that one, or choose another path")
	}
	if !errors.Is(err, syscall.ECONNREFUSED) {
		return err
	}
	return os.Remove(path)
}

// Dial connects to the socket at path.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	address, release, err := shorten(path)
	if err != nil {
		return nil, err
	}
	defer release()
	return new(net.Dialer).DialContext(ctx, "unix", address)
}

// shorten names a long path through a descriptor of its directory.
func shorten(path string) (address string, release func(), err error) {
	if len(path) <= MaxPath {
		return path, func() {}, nil
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return "", nil, err
	}
	return fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)), func() { _ = dir.Close() }, nil
}

type listener struct {
	*net.UnixListener
	path   string
	unlink sync.Once
}

func (l *listener) Close() error {
	l.unlink.Do(func() { _ = os.Remove(l.path) })
	return l.UnixListener.Close()
}
