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

// openDownload returns a blob that containerd has begun to write, or nil. Reads wait for more while alive holds.
func (s Store) openDownload(ctx context.Context, d digest.Digest, alive func(digest.Digest) bool) *download {
	if s.holds(d) || !alive(d) {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(string(s), "ingest"))
	for _, entry := range entries {
		dir := filepath.Join(string(s), "ingest", entry.Name())
		if ref, _ := os.ReadFile(filepath.Join(dir, "ref")); !strings.HasSuffix(string(ref), d.String()) {
			continue
		}
		total, _ := os.ReadFile(filepath.Join(dir, "total"))
		size, err := strconv.ParseInt(string(total), 10, 64)
		if err != nil {
			continue
		}
		if file, err := os.Open(filepath.Join(dir, "data")); err == nil {
			return &download{io.NewSectionReader(file, 0, size), file, func() bool { return alive(d) && background.Pause(ctx, 50*time.Millisecond) }}
		}
	}
	return nil
}

// A download is a file of known size that is still being written. It stays open when containerd moves it.
type download struct {
	*io.SectionReader
	io.Closer
	// wait reports whether more may have come.
	wait func() bool
}

func (d *download) Read(p []byte) (int, error) {
	for {
		n, err := d.SectionReader.Read(p)
		at, _ := d.Seek(0, io.SeekCurrent)
		switch {
		case n > 0:
			return n, nil
		case !errors.Is(err, io.EOF) || at >= d.Size():
			return 0, err
		case !d.wait():
			return 0, io.ErrNoProgress
		}
	}
}
