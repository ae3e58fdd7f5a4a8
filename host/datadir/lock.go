package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/postern-project/postern/host/atomicfile"
)

// Format is the newest layout that this release reads, and the one that it writes.
const Format = 1

// ErrInUse means that another process holds the directory.
var ErrInUse = errors.New("is in use by another postern process")

// Lock is one process's sole claim on a data directory. The kernel drops it when the process dies.
type Lock struct {
	Dir  Dir
	file *os.File
}

// Open makes the directory if need be, claims it, and checks its format.
func Open(path string) (*Lock, error) {
	abs, err := filepath.Abs(path)
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", path, err)
	}
	dir := Dir(abs)
	file, err := openLockFile(dir)
	if err != nil {
		return nil, fmt.Errorf("cannot use data directory %s: %w; set data-dir to a directory that this user can write", abs, err)
	}
	lock := &Lock{Dir: dir, file: file}
	if err := lock.claim(); err != nil {
		_ = file.Close()
		return nil, err
	}
	return lock, nil
}

func openLockFile(dir Dir) (*os.File, error) {
	// Others may look in, to reach a kubeconfig that was shared on purpose. The subdirectories are private.
	if err := os.MkdirAll(string(dir), 0o755); err != nil {
		return nil, err
	}
	return os.OpenFile(dir.Path("lock"), os.O_RDWR|os.O_CREATE, 0o600)
}

func (l *Lock) claim() error {
	err := syscall.Flock(int(l.file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return fmt.Errorf("data directory %s %w%s; stop that one first, or set another data-dir", l.Dir, ErrInUse, l.holder())
	}
	if err != nil {
		return fmt.Errorf("lock data directory %s: %w", l.Dir, err)
	}
	if err := checkFormat(l.Dir); err != nil {
		return err
	}
	// The PID only improves an error message, so a full disk need not stop a restore here.
	_ = l.file.Truncate(0)
	_, _ = l.file.WriteAt([]byte(strconv.Itoa(os.Getpid())), 0)
	return nil
}

func (l *Lock) holder() string {
	text, _ := os.ReadFile(l.file.Name())
	pid, err := strconv.Atoi(string(text))
	if err != nil {
		return ""
	}
	return fmt.Sprintf(" (pid %d)", pid)
}

// Close gives the directory up.
func (l *Lock) Close() error { return l.file.Close() }

func checkFormat(dir Dir) error {
	path := dir.Path("format")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return atomicfile.Write(path, fmt.Appendln(nil, Format), 0o644)
	}
	if err != nil {
		return err
	}
	found, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil || found < 1 {
		return fmt.Errorf("%s does not hold a format version; check that data-dir names a Postern data directory", path)
	}
	if found > Format {
		return fmt.Errorf("data directory %s has format %d, newer than this release reads (%d); run the newer postern that wrote it", dir, found, Format)
	}
	return nil
}
