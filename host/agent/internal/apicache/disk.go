package apicache

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/background"
)

const (
	fileSuffix  = ".json.gz"
	asideSuffix = ".set-aside"
	// saveEvery gathers a burst of changes, and is what a power cut can lose of a small entry.
	saveEvery = time.Second
	// saveRate is the bytes a second at which one entry is rewritten at most.
	saveRate = 32 << 10
)

// A record is the content of one file. Gzip gives it a checksum.
type record struct {
	Owner  string `json:"owner"`
	Key    Key    `json:"key"`
	Answer []byte `json:"answer"`
}

func encodeRecord(owner string, key Key, answer runtime.Object) ([]byte, error) {
	data, err := Encode(answer)
	if err != nil {
		return nil, err
	}
	var file bytes.Buffer
	zip := gzip.NewWriter(&file)
	err = errors.Join(json.NewEncoder(zip).Encode(record{owner, key, data}), zip.Close())
	return file.Bytes(), err
}

func decodeRecord(file []byte, owner string) (Key, *entry, error) {
	zip, err := gzip.NewReader(bytes.NewReader(file))
	if err != nil {
		return Key{}, nil, err
	}
	text, err := io.ReadAll(io.LimitReader(zip, 2*MaxBytes))
	if err != nil {
		return Key{}, nil, err
	}
	var r record
	if err := json.Unmarshal(text, &r); err != nil {
		return Key{}, nil, err
	}
	if r.Owner != owner {
		return Key{}, nil, errors.New("it is from another node, or from before this node last joined by token")
	}
	answer, err := Decode(r.Answer)
	if err != nil {
		return Key{}, nil, err
	}
	e, err := newEntry(answer)
	return r.Key, e, err
}

// Open reads what was kept for owner, which names one node's membership of one
// cluster. Any other file is set aside. It reports false if it was open for owner already.
func (s *Store) Open(owner string) bool {
	s.disk.Lock()
	defer s.disk.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.owner == owner {
		return false
	}
	s.reset(owner)
	files, _ := os.ReadDir(s.dir) // if it cannot be read, the first write says why
	var faults []error
	for _, file := range files {
		path := filepath.Join(s.dir, file.Name())
		switch {
		case strings.HasPrefix(file.Name(), "."):
			_ = os.Remove(path) // a write that a power cut interrupted
		case strings.HasSuffix(path, fileSuffix):
			if err := s.load(path); err != nil {
				faults = append(faults, errors.Join(fmt.Errorf("%s: %w", path, err), os.Rename(path, path+asideSuffix)))
			}
		}
	}
	if len(faults) > 0 {
		s.log.Warn("Set aside damaged or stale files of the offline cache; a server will replace them", "files", len(faults), "first", faults[0])
	}
	return true
}

func (s *Store) load(path string) error {
	file, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	key, e, err := decodeRecord(file, s.owner)
	switch {
	case err != nil:
		return err
	case key.fileName() != filepath.Base(path):
		return errors.New("its name does not match its content")
	}
	s.entries[key] = e
	s.size += e.size
	return nil
}

func (s *Store) reset(owner string) {
	s.owner, s.size, s.saveError = owner, 0, nil
	clear(s.entries)
	clear(s.removed)
	clear(s.tooLarge)
	s.announce()
}

// Erase removes everything from memory and disk, and keeps nothing until the next Open.
// It reports whether there was anything.
func (s *Store) Erase() bool {
	s.disk.Lock()
	defer s.disk.Unlock()
	s.mu.Lock()
	s.reset("")
	s.mu.Unlock()
	if _, err := os.Lstat(s.dir); err != nil {
		return false
	}
	if err := errors.Join(os.RemoveAll(s.dir), atomicfile.SyncDir(filepath.Dir(s.dir))); err != nil {
		s.log.Error("Cannot erase the offline cache, which holds Secrets; remove it by hand", "dir", s.dir, "error", err)
	}
	return true
}

// RemoveSetAside deletes the files that Open set aside, since they may hold Secrets.
func (s *Store) RemoveSetAside() {
	files, _ := os.ReadDir(s.dir)
	for _, file := range files {
		if strings.HasSuffix(file.Name(), asideSuffix) {
			_ = os.RemoveAll(filepath.Join(s.dir, file.Name()))
		}
	}
}

// Run writes changes to disk until ctx ends, and then the last ones.
func (s *Store) Run(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-s.work:
			background.Pause(ctx, saveEvery)
		}
		s.save(false)
	}
	s.save(true)
}

func (s *Store) save(all bool) {
	s.disk.Lock()
	defer s.disk.Unlock()
	s.mu.Lock()
	owner, removed, entries := s.owner, slices.Collect(maps.Keys(s.removed)), maps.Clone(s.entries)
	clear(s.removed)
	s.mu.Unlock()

	var failure error
	for _, key := range removed {
		if err := os.Remove(filepath.Join(s.dir, key.fileName())); err == nil {
			failure = errors.Join(failure, atomicfile.SyncDir(s.dir))
		} else if !errors.Is(err, fs.ErrNotExist) {
			failure = err
		}
	}
	for key, e := range entries {
		if err := s.saveEntry(owner, key, e, all); err != nil {
			failure = err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if failure != nil && s.saveError == nil {
		s.log.Warn("Cannot write the offline cache; trying again", "error", failure)
	}
	s.saveError = failure
}

func (s *Store) saveEntry(owner string, key Key, e *entry, now bool) error {
	s.mu.Lock()
	if !e.unsaved || !now && time.Now().Before(e.saveAfter) {
		if e.unsaved {
			background.Wake(s.work)
		}
		s.mu.Unlock()
		return nil
	}
	answer, err := e.answer()
	e.unsaved = false
	s.mu.Unlock()

	var file []byte
	if err == nil {
		file, err = encodeRecord(owner, key, answer)
	}
	if err == nil {
		err = atomicfile.Write(filepath.Join(s.dir, key.fileName()), file, 0o600)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e.saveAfter = time.Now().Add(time.Duration(len(file)) * time.Second / saveRate)
	if err != nil {
		e.unsaved = true
		background.Wake(s.work)
	}
	return err
}
