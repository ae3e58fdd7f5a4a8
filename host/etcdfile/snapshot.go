package etcdfile

import (
	"archive/zip"
	"bufio"
	"bytes"
	"compress/flate"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// MaxExpanded bounds what a zip may expand to. It is twice the largest database that etcd recommends.
const MaxExpanded = 16 << 30

const (
	bufferSize = 256 << 10
	// A database starts with a page header, then bbolt's magic number.
	magicOffset = 16
	boltMagic   = 0xED0CDAED
)

// WriteSnapshot writes a database and then its SHA-256, which is etcd's own
// snapshot format. If entry is not empty, it wraps that in a zip under this name.
func WriteSnapshot(w io.Writer, database io.WriterTo, entry string, meter *Meter) error {
	buffered := bufio.NewWriterSize(w, bufferSize)
	body, finish := io.Writer(buffered), func() error { return nil }
	if entry != "" {
		archive := zip.NewWriter(buffered)
		// A snapshot holds up defragmentation, so speed counts for more than the last tenth of size.
		archive.RegisterCompressor(zip.Deflate, func(w io.Writer) (io.WriteCloser, error) { return flate.NewWriter(w, flate.BestSpeed) })
		header := &zip.FileHeader{Name: entry, Method: zip.Deflate, Modified: time.Now()}
		header.SetMode(0o600)
		var err error
		if body, err = archive.CreateHeader(header); err != nil {
			return err
		}
		finish = archive.Close
	}
	sum := sha256.New()
	if _, err := database.WriteTo(io.MultiWriter(body, sum, meter)); err != nil {
		return err
	}
	if _, err := body.Write(sum.Sum(nil)); err != nil {
		return err
	}
	if err := finish(); err != nil {
		return err
	}
	return buffered.Flush()
}

// CheckSnapshot reads a whole snapshot, compressed or not, and compares its checksum.
func CheckSnapshot(ctx context.Context, path string, report Reporter) error {
	return withSnapshot(path, func(body io.Reader, size int64, _ bool) error {
		return copyChecked(NewMeter(ctx, "verifying", size, report), body, size)
	})
}

// UnpackSnapshot is CheckSnapshot, but also returns the path of an uncompressed
// snapshot: path itself, or a new file in the directory scratch.
func UnpackSnapshot(ctx context.Context, path, scratch string, report Reporter) (plain string, err error) {
	return unpack(ctx, path, scratch, io.Discard, report)
}

// unpack also writes the uncompressed snapshot to observer.
func unpack(ctx context.Context, path, scratch string, observer io.Writer, report Reporter) (plain string, err error) {
	err = withSnapshot(path, func(body io.Reader, size int64, zipped bool) error {
		if !zipped {
			plain = path
			return copyChecked(io.MultiWriter(observer, NewMeter(ctx, "verifying", size, report)), body, size)
		}
		if err := NeedSpace(scratch, size); err != nil {
			return err
		}
		// The entry's own name is never used as a path.
		plain = filepath.Join(scratch, "unpacked")
		out, err := os.OpenFile(plain, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		err = copyChecked(io.MultiWriter(out, observer, NewMeter(ctx, "unpacking", size, report)), body, size)
		return errors.Join(err, out.Close())
	})
	return plain, err
}

func withSnapshot(path string, use func(body io.Reader, size int64, zipped bool) error) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return errors.New("it is a directory; name one snapshot file")
	case !info.Mode().IsRegular():
		return errors.New("it is not a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return readSnapshot(file, info.Size(), use)
}

func readSnapshot(file io.ReaderAt, size int64, use func(body io.Reader, size int64, zipped bool) error) error {
	var start [2]byte
	if n, _ := file.ReadAt(start[:], 0); string(start[:n]) != "PK" {
		return use(io.NewSectionReader(file, 0, size), size, false)
	}
	archive, err := zip.NewReader(file, size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return fmt.Errorf("the zip is damaged or cut short: %w", err)
	}
	if len(archive.File) != 1 {
		return fmt.Errorf("the zip holds %d entries, and a snapshot has one", len(archive.File))
	}
	entry := archive.File[0]
	switch {
	case strings.ContainsAny(entry.Name, `/\`) || !filepath.IsLocal(entry.Name) || !entry.Mode().IsRegular():
		return fmt.Errorf("the zip's entry %.100q names a path or a link, not a plain file", entry.Name)
	case entry.UncompressedSize64 > MaxExpanded:
		return fmt.Errorf("the zip expands to %s, past the limit of %s", humanize.IBytes(entry.UncompressedSize64), humanize.IBytes(MaxExpanded))
	}
	body, err := entry.Open()
	if err != nil {
		return fmt.Errorf("the zip is damaged: %w", err)
	}
	defer body.Close()
	return use(body, int64(entry.UncompressedSize64), true)
}

// copyChecked copies a snapshot of the given size. It refuses what is no database after the first bytes.
func copyChecked(dst io.Writer, src io.Reader, size int64) error {
	body := bufio.NewReaderSize(damageReader{src}, bufferSize)
	head, err := body.Peek(magicOffset + 4)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if err != nil || binary.NativeEndian.Uint32(head[magicOffset:]) != boltMagic {
		return errors.New("it is not an etcd snapshot")
	}
	if size%512 != sha256.Size {
		return errors.New("it does not end in a checksum, so it is truncated or was not saved as a snapshot")
	}
	sum, err := copyHashed(dst, io.LimitReader(body, size-sha256.Size))
	if err != nil {
		return err
	}
	// Reading past the end also has a zip compare its own checksum.
	stored, err := io.ReadAll(io.LimitReader(body, sha256.Size+1))
	if err != nil {
		return err
	}
	if !bytes.Equal(stored, sum) {
		return errors.New("it is corrupt: its checksum does not match")
	}
	_, err = dst.Write(stored)
	return err
}

// copyHashed returns the SHA-256 of what it copied. Hashing is the slowest step, so it gets a goroutine of its own.
func copyHashed(dst io.Writer, src io.Reader) (sum []byte, err error) {
	hash, hashed := sha256.New(), make(chan struct{})
	from, to := io.Pipe()
	go func() {
		defer close(hashed)
		_, _ = io.CopyBuffer(hash, from, make([]byte, bufferSize)) // neither end can fail
	}()
	_, err = io.CopyBuffer(io.MultiWriter(to, dst), src, make([]byte, bufferSize))
	_ = to.Close()
	<-hashed
	return hash.Sum(nil), err
}

// damageReader tells the errors of a snapshot from those of the place it is copied to.
type damageReader struct{ io.Reader }

func (r damageReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = fmt.Errorf("it is corrupt or unreadable: %w", err)
	}
	return n, err
}
