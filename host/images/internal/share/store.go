package share

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/postern-project/postern/host/background"
)

// downloadStall is how long a download of containerd's may stand still and yet be followed.
const downloadStall = stallLimit - 5*time.Second

// A Store is the directory of containerd's content. Its files are read as they lie,
// since containerd's API gives nothing of a blob that is still arriving.
type Store string

func (s Store) path(d digest.Digest) string {
	return filepath.Join(string(s), "blobs", d.Algorithm().String(), d.Encoded())
}

// collect adds a manifest and all that it leads to, as far as they are here. Other platforms' mostly are not.
func (s Store) collect(manifest digest.Digest, found map[digest.Digest]bool) {
	if found[manifest] || !s.holds(manifest) {
		return
	}
	found[manifest] = true
	file, err := os.Open(s.path(manifest))
	if err != nil {
		return
	}
	var parts struct {
		Manifests, Layers []oci.Descriptor
		Config            oci.Descriptor
	}
	_ = json.NewDecoder(io.LimitReader(file, maxManifestSize)).Decode(&parts) // then it leads to nothing
	_ = file.Close()
	for _, child := range parts.Manifests {
		s.collect(child.Digest, found)
	}
	for _, blob := range append(parts.Layers, parts.Config) {
		if s.holds(blob.Digest) {
			found[blob.Digest] = true
		}
	}
}

func (s Store) holds(d digest.Digest) bool {
	if !Shareable(d) {
		return false
	}
	_, err := os.Stat(s.path(d))
	return err == nil
}

// open returns a blob that is here, or that containerd is downloading now.
func (s Store) open(ctx context.Context, d digest.Digest) (io.ReadSeekCloser, error) {
	if !s.holds(d) {
		if download := s.openDownload(ctx, d); download != nil {
			return download, nil
		}
	}
	return os.Open(s.path(d))
}

func (s Store) openDownload(ctx context.Context, d digest.Digest) *download {
	entries, _ := os.ReadDir(filepath.Join(string(s), "ingest"))
	for _, entry := range entries {
		dir := filepath.Join(string(s), "ingest", entry.Name())
		if ref, _ := os.ReadFile(filepath.Join(dir, "ref")); !strings.HasSuffix(string(ref), d.String()) {
			continue
		}
		total, _ := os.ReadFile(filepath.Join(dir, "total"))
		size, sizeErr := strconv.ParseInt(string(total), 10, 64)
		info, err := os.Stat(filepath.Join(dir, "data"))
		if sizeErr != nil || err != nil || time.Since(info.ModTime()) > downloadStall {
			continue
		}
		if file, err := os.Open(filepath.Join(dir, "data")); err == nil {
			return &download{io.NewSectionReader(file, 0, size), file, ctx}
		}
	}
	return nil
}

// A download is a file of known size that is still being written. It stays open when containerd moves it.
type download struct {
	*io.SectionReader
	io.Closer
	ctx context.Context
}

func (d *download) Read(p []byte) (int, error) {
	for began := time.Now(); ; {
		n, err := d.SectionReader.Read(p)
		at, _ := d.Seek(0, io.SeekCurrent)
		switch {
		case n > 0:
			return n, nil
		case !errors.Is(err, io.EOF) || at >= d.Size():
			return 0, err
		case time.Since(began) > downloadStall || !background.Pause(d.ctx, 50*time.Millisecond):
			return 0, io.ErrNoProgress
		}
	}
}
