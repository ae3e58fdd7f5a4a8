package store

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/datastore/storetest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func random(size int) (Version, []byte) {
	stored := make([]byte, size)
	_, _ = rand.Read(stored)
	return Version{ID: ID(stored), StoredBytes: size}, stored
}

func TestStore(t *testing.T) {
	etcd := storetest.Started(t, "a")
	s, ctx := New(etcd.Client(), etcd.Log), t.Context()
	install := func(name string, v Version, stored []byte) error {
		change, err := s.Change(ctx, name)
		if err != nil {
			return err
		}
		defer change.Close()
		_, err = change.Append(ctx, v, stored)
		return err
	}
	history := func(name string) History {
		entry, err := s.Histories.Fetch(ctx, name)
		must(t, err)
		return entry.Value
	}
	chunks := func() int64 {
		response, err := etcd.Client().Get(ctx, chunkPrefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
		must(t, err)
		return response.Count
	}
	first, firstBytes := random(12*chunkSize - 1)

	t.Run("AModuleMayBeLargerThanAValue", func(t *testing.T) {
		must(t, install("big", first, firstBytes))
		if read, err := s.Read(ctx, history("big").Last()); err != nil || !bytes.Equal(read, firstBytes) {
			t.Errorf("got %d bytes, %v", len(read), err)
		}
	})

	t.Run("AChangeThatIsCutShortLeavesTheFormerVersion", func(t *testing.T) {
		change, err := s.Change(ctx, "big")
		must(t, err)
		second, stored := random(2 * chunkSize)
		must(t, change.write(ctx, stored))
		change.Close() // as when its server dies, and the lease runs out
		_, err = change.Append(ctx, second, nil)
		storetest.Refused(t, err, "lost touch")
		if last := history("big").Last(); last.ID != first.ID || chunks() != 14 {
			t.Errorf("%d chunks, and in force %+v", chunks(), last)
		}
		must(t, install("big", Version{Removed: true}, nil))
		if chunks() != 12 {
			t.Errorf("the next change left %d chunks", chunks())
		}
	})

	t.Run("ConcurrentChangesAreNumberedAndOldOnesGo", func(t *testing.T) {
		var installs sync.WaitGroup
		for range KeptVersions + 2 {
			installs.Go(func() {
				v, stored := random(100)
				if err := install("big", v, stored); err != nil {
					t.Error(err)
				}
			})
		}
		installs.Wait()
		h := history("big")
		for _, v := range h.Versions {
			_, err := s.Read(ctx, v)
			must(t, err)
		}
		if len(h.Versions) != KeptVersions || h.Last().Number != KeptVersions+4 || chunks() != KeptVersions {
			t.Errorf("%d chunks, for %+v", chunks(), h)
		}
		if _, err := s.Read(ctx, first); !errors.Is(err, ErrDamaged) {
			t.Errorf("got %v for a version whose chunks are gone", err)
		}
	})

	t.Run("Limits", func(t *testing.T) {
		s.maxBytes = 1 << 20
		storetest.Refused(t, install("other", first, firstBytes), "more than 1 MiB")
		for i := 1; i < maxModules; i++ {
			must(t, s.Histories.Put(ctx, fmt.Sprint(i), History{}))
		}
		v, stored := random(100)
		storetest.Refused(t, install("other", v, stored), "64 modules")
		change, err := s.Change(ctx, "big")
		must(t, err)
		must(t, change.Purge(ctx))
		change.Close()
		if must(t, install("other", v, stored)); chunks() != 1 {
			t.Errorf("%d chunks are left", chunks())
		}
	})
}
