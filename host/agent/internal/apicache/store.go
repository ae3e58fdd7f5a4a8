package apicache

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/dustin/go-humanize"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/postern-project/postern/host/background"
)

// Limits of a Store. An answer that would pass one is not kept.
const (
	MaxBytes   = 64 << 20
	MaxEntries = 4096
)

// A Store holds answers in memory, and Run copies them to disk.
type Store struct {
	dir  string
	log  *slog.Logger
	work chan struct{} // wakes Run

	disk sync.Mutex // held while files change, and taken before mu

	mu sync.Mutex // guards the rest
	// owner is empty while nothing may be kept.
	owner   string
	entries map[Key]*entry
	size    int
	// removed lists the entries whose files have yet to go.
	removed map[Key]bool
	// tooLarge lists the answers that a limit has kept out.
	tooLarge  map[Key]bool
	saveError error
	changed   chan struct{}
}

// New returns a Store that keeps nothing until it is opened.
func New(dir string, log *slog.Logger) *Store {
	return &Store{
		dir: dir, log: log, work: make(chan struct{}, 1), changed: make(chan struct{}),
		entries: map[Key]*entry{}, removed: map[Key]bool{}, tooLarge: map[Key]bool{},
	}
}

// Put takes answer over, as the answer to key.
func (s *Store) Put(key Key, answer runtime.Object) error {
	e, err := newEntry(answer)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.remove(key)
		return err
	}
	if s.owner == "" {
		return nil
	}
	if old := s.entries[key]; old != nil {
		// The kubelet reads each volume's objects again every minute.
		if key.Token == "" && maps.EqualFunc(old.items, e.items, sameVersion) {
			old.list = e.list
			return nil
		}
		e.saveAfter = old.saveAfter
		s.size -= old.size
	}
	s.entries[key] = e
	s.size += e.size
	s.touch(key, e)
	return nil
}

func sameVersion(a, b Object) bool {
	return a.GetResourceVersion() == b.GetResourceVersion() && a.GetResourceVersion() != ""
}

// Apply brings the list at key up to date with an event of its watch, and takes the object over.
func (s *Store) Apply(key Key, kind watch.EventType, object Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entries[key]
	if e == nil || e.list == nil {
		return
	}
	_ = meta.NewAccessor().SetResourceVersion(e.list, object.GetResourceVersion()) // every list has one
	if kind == watch.Bookmark {
		return
	}
	s.size -= e.size
	if kind == watch.Deleted {
		e.remove(object)
	} else {
		e.set(object)
	}
	s.size += e.size
	s.touch(key, e)
}

// Edit replaces an object in each list of client that has it. The next answer from a server undoes that.
func (s *Store) Edit(client Client, resource string, object Object) {
	// So that Put does not take the server's version for the same.
	object.SetResourceVersion("")
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, e := range s.entries {
		if key.Client == client && key.Resource == resource && e.items[itemName(object)] != nil {
			s.size -= e.size
			e.set(object)
			s.size += e.size
			s.touch(key, e)
		}
	}
}

// touch follows each change of an entry.
func (s *Store) touch(key Key, e *entry) {
	if s.size > MaxBytes || len(s.entries) > MaxEntries {
		if !s.tooLarge[key] {
			s.log.Warn("The offline cache is full, so this will be missing while the node is offline", "path", key.Path(), "fields", key.Fields)
		}
		s.remove(key)
		s.tooLarge[key] = true
		return
	}
	e.unsaved = true
	delete(s.removed, key)
	delete(s.tooLarge, key)
	s.announce()
}

func (s *Store) announce() {
	close(s.changed)
	s.changed = make(chan struct{})
	background.Wake(s.work)
}

// Remove forgets the answer to key.
func (s *Store) Remove(key Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(key)
}

func (s *Store) remove(key Key) {
	delete(s.tooLarge, key)
	if e := s.entries[key]; e != nil {
		s.size -= e.size
		delete(s.entries, key)
		s.removed[key] = true
		s.announce()
	}
}

// Changed is closed at the next change.
func (s *Store) Changed() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.changed
}

// Keys lists the questions that have an answer, or whose answer did not fit.
func (s *Store) Keys() []Key {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(slices.Collect(maps.Keys(s.entries)), maps.Keys(s.tooLarge))
}

// Get returns the answer to key, or nil. It finds one object in a list too. The caller must not change it.
func (s *Store) Get(key Key) runtime.Object {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.entries[key]; e != nil {
		if answer, err := e.answer(); err == nil {
			return answer
		}
	}
	for k, e := range s.entries {
		if object := e.items[key.Namespace+"/"+key.Name]; object != nil && e.list != nil && key.Token == "" && k.Client == key.Client && k.Resource == key.Resource {
			return object
		}
	}
	return nil
}

// All returns the objects of one type that client was told of, by name. The caller must not change them.
func All[T Object](s *Store, client Client) []T {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := map[string]T{}
	for key, e := range s.entries {
		for name, object := range e.items {
			typed, ok := object.(T)
			if !ok || key.Client != client {
				break
			}
			found[name] = typed
		}
	}
	all := make([]T, 0, len(found))
	for _, name := range slices.Sorted(maps.Keys(found)) {
		all = append(all, found[name])
	}
	return all
}

// Describe says how much is kept, or why an offline start would lack something.
func (s *Store) Describe() (string, error) {
	s.disk.Lock() // an entry that is being written no longer counts as unsaved
	defer s.disk.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.owner == "":
		return "", errors.New("erased, since a server has refused this node; see the log")
	case s.saveError != nil:
		return "", s.saveError
	case len(s.tooLarge) > 0:
		return "", fmt.Errorf("full: %d answers are left out by the limits of %s and %d answers; see the log", len(s.tooLarge), humanize.IBytes(MaxBytes), MaxEntries)
	}
	unsaved := len(s.removed)
	for _, e := range s.entries {
		if e.unsaved {
			unsaved++
		}
	}
	text := fmt.Sprintf("%d answers, %s", len(s.entries), humanize.IBytes(uint64(s.size)))
	if unsaved > 0 {
		return fmt.Sprintf("%s, %d still to be written", text, unsaved), nil
	}
	return text + ", all on disk", nil
}
