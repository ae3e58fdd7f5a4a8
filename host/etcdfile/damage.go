package etcdfile

import (
	"context"
	"errors"
	"io"
	"os"
	"syscall"

	bolterrors "go.etcd.io/bbolt/errors"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
)

// CheckDatabase checks every page of a database or an uncompressed snapshot. It takes no lock.
// Call it before etcd's code opens the file, since that ends the process at a damaged page.
func CheckDatabase(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	var pages pageChecker
	if _, err := io.CopyBuffer(&pages, struct{ io.Reader }{file}, make([]byte, bufferSize)); err != nil {
		return err
	}
	return pages.check()
}

// VerifySnapshot is CheckSnapshot and CheckDatabase in one pass, also over a zip.
func VerifySnapshot(ctx context.Context, path string, report Reporter) error {
	return withSnapshot(path, func(body io.Reader, size int64, _ bool) error {
		var pages pageChecker
		if err := copyChecked(io.MultiWriter(&pages, NewMeter(ctx, "verifying", size, report)), body, size); err != nil {
			return err
		}
		return pages.check()
	})
}

// UnpackVerified is UnpackSnapshot and CheckDatabase in one pass.
func UnpackVerified(ctx context.Context, path, scratch string, report Reporter) (plain string, err error) {
	var pages pageChecker
	if plain, err = unpack(ctx, path, scratch, &pages, report); err != nil {
		return "", err
	}
	return plain, pages.check()
}

// IsDamage reports whether an error from reading etcd's files is the fault of what they hold. It is
// false for a lock, a permission, a full disk and the like, after which the same files may read well.
func IsDamage(err error) bool {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno == syscall.ENOENT || errno == syscall.EIO
	}
	return err != nil && !errors.Is(err, bolterrors.ErrTimeout) && !errors.Is(err, fileutil.ErrLocked) &&
		!errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded)
}
