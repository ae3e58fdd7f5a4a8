package etcdfile

import (
	"fmt"
	"syscall"

	"github.com/dustin/go-humanize"
)

// NeedSpace fails unless the file system of dir has room for size more bytes.
// Filling it up would stop an etcd that runs there.
func NeedSpace(dir string, size int64) error {
	var stat syscall.Statfs_t
	if err := syscall.Statfs(dir, &stat); err != nil {
		return fmt.Errorf("measure the free space in %s: %w", dir, err)
	}
	// Some file systems, such as many FUSE ones, report no size at all.
	if free := stat.Bavail * uint64(stat.Bsize); stat.Blocks > 0 && free < uint64(size) {
		return fmt.Errorf("%w: %s has %s free, and this needs %s; free some space and try again",
			syscall.ENOSPC, dir, humanize.IBytes(free), humanize.IBytes(uint64(size)))
	}
	return nil
}
