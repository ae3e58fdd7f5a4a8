package etcdfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/protobuf/proto"
)

const testPageSize = 4096

// churned returns a database after each of some rounds of random writes and deletions,
// and the pages that start a branch or a leaf in the last.
func churned(t testing.TB, seed uint64, rounds int) (versions [][]byte, inUse []int) {
	t.Helper()
	random, path := rand.New(rand.NewPCG(seed, 0)), filepath.Join(t.TempDir(), "db")
	db, err := bolt.Open(path, 0o600, &bolt.Options{NoSync: true, NoFreelistSync: seed%2 == 0, PageSize: testPageSize})
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	for range rounds {
		err := db.Update(func(tx *bolt.Tx) error {
			meta, _ := tx.CreateBucketIfNotExists([]byte("meta"))
			keys, _ := tx.CreateBucketIfNotExists([]byte("key"))
			err := meta.Put([]byte("not a record"), []byte{0})
			for range 40 {
				key := mvcc.RevToBytes(mvcc.Revision{Main: 1 + random.Int64N(200)}, mvcc.NewRevBytes())
				record, _ := proto.Marshal(&mvccpb.KeyValue{Key: []byte("k"), Value: bytes.Repeat([]byte("v"), random.IntN(1<<random.IntN(15)))})
				if err = errors.Join(err, keys.Put(key, record)); random.IntN(3) == 0 {
					err = errors.Join(err, keys.Delete(key))
				}
			}
			return err
		})
		file, readErr := os.ReadFile(path)
		if err != nil || readErr != nil {
			t.Fatal(err, readErr)
		}
		versions = append(versions, file)
	}
	_ = db.View(func(tx *bolt.Tx) error {
		for id := 2; int64(id*testPageSize) < tx.Size(); id++ {
			if page, _ := tx.Page(id); page.Type == "leaf" || page.Type == "branch" {
				inUse = append(inUse, id)
				id += page.OverflowCount
			}
		}
		return nil
	})
	return versions, inUse
}

func checkPages(file []byte, chunk int) error {
	var pages pageChecker
	for ; len(file) > 0; file = file[min(chunk, len(file)):] {
		_, _ = pages.Write(file[:min(chunk, len(file))])
	}
	return pages.check()
}

// A false alarm would keep a good server from starting.
func TestWholeDatabasesPass(t *testing.T) {
	for seed := range uint64(8) {
		versions, _ := churned(t, seed, 25)
		for round, file := range versions {
			if err := checkPages(file, 1000+5000*round); err != nil {
				t.Fatalf("seed %d, round %d: %v", seed, round, err)
			}
		}
		// A power cut can tear the header that is being written.
		for header := range 2 {
			torn := bytes.Clone(versions[len(versions)-1])
			torn[header*testPageSize+40]++
			if err := checkPages(torn, bufferSize); err != nil && os.Getpagesize() == testPageSize {
				t.Fatalf("seed %d, with header %d torn: %v", seed, header, err)
			}
		}
	}
}

func TestEachDamagedPageIsNamed(t *testing.T) {
	versions, inUse := churned(t, 2, 12)
	whole, path := versions[len(versions)-1], filepath.Join(t.TempDir(), "db")
	if len(inUse) < 20 {
		t.Fatalf("only %d pages are in use", len(inUse))
	}
	for name, damage := range map[string]func(page []byte){
		"zeroed":             func(page []byte) { clear(page) },
		"overwritten":        func(page []byte) { copy(page, bytes.Repeat([]byte("rot "), testPageSize)) },
		"all but its header": func(page []byte) { clear(page[pageHeaderSize:]) },
		"too many entries":   func(page []byte) { binary.NativeEndian.PutUint16(page[10:], 60000) },
	} {
		for _, id := range inUse {
			file := bytes.Clone(whole)
			damage(file[id*testPageSize:][:testPageSize])
			if err := os.WriteFile(path, file, 0o600); err != nil {
				t.Fatal(err)
			}
			_, err := Walk(path)
			if found, ok := errors.AsType[*PageError](err); !ok || found.Page != uint64(id) || !IsDamage(err) {
				t.Fatalf("page %d %s: %v", id, name, err)
			}
		}
	}
	if err := checkPages(whole[:inUse[len(inUse)-1]*testPageSize], bufferSize); err == nil {
		t.Fatal("a database without its last page passed")
	}
}

func TestAZipIsCheckedPageByPage(t *testing.T) {
	versions, inUse := churned(t, 2, 3)
	database, path := versions[2], filepath.Join(t.TempDir(), "snapshot.zip")
	verify := func() error {
		var file bytes.Buffer
		err := errors.Join(WriteSnapshot(&file, bytes.NewReader(database), "entry", NewMeter(t.Context(), "saving", 1, nil)), os.WriteFile(path, file.Bytes(), 0o600))
		if err != nil {
			t.Fatal(err)
		}
		return VerifySnapshot(t.Context(), path, nil)
	}
	if err := verify(); err != nil {
		t.Fatal(err)
	}
	clear(database[inUse[0]*testPageSize:][:testPageSize])
	want := fmt.Sprintf("page %d of the database, at byte %d, holds only zeros", inUse[0], inUse[0]*testPageSize)
	if err := verify(); err == nil || err.Error() != want {
		t.Fatalf("got %v, want %s", err, want)
	}
}

// What passes must be safe to hand to bbolt, which would end the process.
func FuzzPages(f *testing.F) {
	versions, inUse := churned(f, 2, 3)
	f.Add(uint(0), uint16(10), []byte{0xff, 0xff})
	f.Add(uint(1), uint16(24), []byte{3, 0, 0, 0})
	f.Fuzz(func(t *testing.T, page uint, at uint16, patch []byte) {
		file, path := bytes.Clone(versions[2]), filepath.Join(t.TempDir(), "db")
		copy(file[inUse[page%uint(len(inUse))]*testPageSize+int(at%testPageSize):], patch)
		if err := os.WriteFile(path, file, 0o600); err != nil {
			t.Fatal(err)
		}
		_, _ = Walk(path)
	})
}
