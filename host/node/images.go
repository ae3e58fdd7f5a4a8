//go:build linux

package node

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/process"
)

const importTimeout = 30 * time.Minute

var (
	archiveName = regexp.MustCompile(`(?i)^[^.].*\.(tar|tar\.gz|tgz|tar\.zst|tzst|tar\.bz2|tbz)$`)
	unpacking   = regexp.MustCompile(`(?m)^unpacking (\S+) `)
)

// An importer loads image archives into containerd.
type importer struct {
	dir    string
	socket string
	// snapshotter is empty for containerd's default.
	snapshotter string
	// registry is system-default-registry, under which each image is named too.
	registry string
	// record is a file that remembers what each archive held, so that a restart need not read gigabytes again.
	record string
	log    *slog.Logger
}

type imported struct {
	Stamp  string   `json:"stamp"`
	Images []string `json:"images"`
}

// run imports every archive that is new, has changed, or whose images are gone. One that fails holds up no other.
func (im importer) run(ctx context.Context) error {
	if err := os.MkdirAll(im.dir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(im.dir)
	if err != nil || len(entries) == 0 {
		return err
	}
	listed, err := im.ctr(ctx, nil, "images", "ls", "--quiet")
	if err != nil {
		return fmt.Errorf("cannot import %s, which needs containerd and its ctr: %w", im.dir, err)
	}
	present := strings.Fields(listed)
	var before map[string]imported
	if text, err := os.ReadFile(im.record); err == nil {
		_ = json.Unmarshal(text, &before) // a damaged record costs only time
	}
	after := map[string]imported{}
	var errs []error
	for _, entry := range entries {
		path := filepath.Join(im.dir, entry.Name())
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() || !archiveName.MatchString(entry.Name()) {
			if !strings.HasPrefix(entry.Name(), ".") {
				im.log.Warn("Not importing a file that is not a .tar, .tar.gz, .tar.zst or .tar.bz2 archive", "file", path)
			}
			continue
		}
		done := before[entry.Name()]
		stamp := fmt.Sprint(info.Size(), " ", info.ModTime().UnixNano(), " ", im.snapshotter, im.registry)
		if done.Stamp != stamp || slices.ContainsFunc(done.Images, func(name string) bool { return !slices.Contains(present, name) }) {
			if done.Images, err = im.load(ctx, path); err != nil {
				errs = append(errs, fmt.Errorf("cannot import %s: %w; replace it with the output of docker save or ctr images export", path, err))
				continue
			}
			im.log.Info("Imported images", "file", path, "images", done.Images)
		}
		after[entry.Name()] = imported{Stamp: stamp, Images: done.Images}
	}
	text, err := json.Marshal(after)
	if err == nil {
		err = atomicfile.Write(im.record, text, 0o600)
	}
	return errors.Join(append(errs, err)...)
}

func (im importer) load(ctx context.Context, path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	archive, err := decompress(file)
	if err != nil {
		return nil, err
	}
	defer func() { _ = archive.Close() }()
	args := []string{"images", "import"}
	if help, _ := im.ctr(ctx, nil, "images", "import", "--help"); strings.Contains(help, "--local") {
		// From 2.0 the default is a service that unpacks for its own choice of snapshotter, and prints no names.
		args = append(args, "--local")
	}
	if im.snapshotter != "" {
		args = append(args, "--snapshotter", im.snapshotter)
	}
	out, err := im.ctr(ctx, archive, append(args, "-")...)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, match := range unpacking.FindAllStringSubmatch(out, -1) {
		name := match[1]
		names = append(names, name)
		if alias := underRegistry(im.registry, name); alias != name && !strings.Contains(name, "@") {
			if _, err := im.ctr(ctx, nil, "images", "tag", "--force", "--", name, alias); err != nil {
				return nil, err
			}
			names = append(names, alias)
		}
	}
	for _, name := range names {
		// The kubelet would collect an unused image, which a node without a registry cannot get back.
		if _, err := im.ctr(ctx, nil, "images", "label", "--", name, "io.cri-containerd.pinned=pinned"); err != nil {
			return nil, err
		}
	}
	if len(names) == 0 {
		return nil, errors.New("it holds no named image for this machine's architecture")
	}
	return names, nil
}

func (im importer) ctr(ctx context.Context, stdin io.Reader, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, importTimeout)
	defer cancel()
	return process.Output(ctx, stdin, "ctr", append([]string{"--address", im.socket, "--namespace", "k8s.io"}, args...)...)
}

// decompress goes by content, since browsers and download tools unpack or rename as they please.
func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 1<<16)
	magic, _ := buffered.Peek(4)
	switch {
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		return gzip.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("BZh")):
		return io.NopCloser(bzip2.NewReader(buffered)), nil
	case bytes.Equal(magic, []byte{0x28, 0xb5, 0x2f, 0xfd}):
		decoder, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return io.NopCloser(buffered), nil
}
