//go:build linux

package lab

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	scratchPrefix = "postern-lab"
	// ownerFile is locked for as long as the process that made its directory lives.
	ownerFile = "owner.lock"
)

// scratch is a directory with a short path, for sockets' sake, that goes when the sandbox does.
func scratch() string { return os.Getenv(envScratch) }

func makeScratch() (dir string, remove func() error, err error) {
	removeStaleScratch()
	if dir, err = os.MkdirTemp("", scratchPrefix); err != nil {
		return "", nil, err
	}
	// The lock gets its name only once it is held, or another run could remove it as stale.
	owner, err := os.CreateTemp(dir, "")
	if err == nil {
		err = errors.Join(unix.Flock(int(owner.Fd()), unix.LOCK_EX), os.Rename(owner.Name(), filepath.Join(dir, ownerFile)),
			os.Chmod(dir, 0o755)) // tests of file permissions run programs as another user
	}
	if err != nil {
		return "", nil, errors.Join(err, os.RemoveAll(dir))
	}
	return dir, func() error { return errors.Join(removeScratch(dir), owner.Close()) }, nil
}

func removeScratch(dir string) error {
	return errors.Join(removeCgroups(filepath.Base(dir)+"-*"), os.RemoveAll(dir))
}

// removeStaleScratch removes what this user's earlier runs left when they were killed with SIGKILL.
func removeStaleScratch() {
	dirs, _ := filepath.Glob(filepath.Join(os.TempDir(), scratchPrefix+"*"))
	for _, dir := range dirs {
		var stat unix.Stat_t
		if unix.Lstat(dir, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFDIR || int(stat.Uid) != os.Geteuid() {
			continue
		}
		owner, err := os.Open(filepath.Join(dir, ownerFile))
		if err != nil {
			continue
		}
		if unix.Flock(int(owner.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			_ = removeScratch(dir) // not this run's failure
		}
		_ = owner.Close()
	}
}
