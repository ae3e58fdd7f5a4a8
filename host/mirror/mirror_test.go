package mirror_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/postern-project/postern/host/datastore/storetest"
	"github.com/postern-project/postern/host/mirror"
)

func TestTheCopyCatchesUpAcrossACompaction(t *testing.T) {
	server := storetest.Started(t, "a")
	ctx, cancel := context.WithCancel(t.Context())
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	m := mirror.New[int](server.Client(), "/m/", server.Log)
	check(m.Swap(ctx, "gone", 0, 1))
	server.Put(t, "/m/damaged", "{")
	revision, err := m.Load(ctx)
	check(err)
	if err := m.Swap(ctx, "gone", 0, 2); !errors.Is(err, mirror.ErrChanged) {
		t.Errorf("creating a record twice: %v", err)
	}

	check(m.Delete(ctx, "gone", m.Cached("gone").Revision))
	check(m.Put(ctx, "missed", 3))
	_, err = server.Client().Compact(ctx, server.Put(t, "/elsewhere", ""))
	check(err)
	changed, done := make(chan string, 8), make(chan struct{})
	m.OnChange(func(name string) { changed <- name })
	go func() {
		defer close(done)
		m.Follow(ctx, revision)
	}()
	defer func() { cancel(); <-done }()
	names := []string{<-changed, <-changed}
	check(m.Put(ctx, "watched", 4))
	names = append(names, <-changed)
	if slices.Sort(names); !slices.Equal(names, []string{"gone", "missed", "watched"}) || !slices.Equal(m.Values(), []int{3, 4}) {
		t.Errorf("heard of %v, and holds %v", names, m.Values())
	}
}
