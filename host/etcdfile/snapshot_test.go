package etcdfile

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// sample is a snapshot of something that starts like a database.
func sample(t testing.TB, entry string) []byte {
	t.Helper()
	database := make([]byte, 4096)
	_, _ = rand.NewChaCha8([32]byte{}).Read(database)
	binary.NativeEndian.PutUint32(database[magicOffset:], boltMagic)
	var out bytes.Buffer
	if err := WriteSnapshot(&out, bytes.NewReader(database), entry, NewMeter(t.Context(), "saving", 4096, nil)); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

// contents returns the uncompressed snapshot in file.
func contents(file []byte) ([]byte, error) {
	var out bytes.Buffer
	err := readSnapshot(bytes.NewReader(file), int64(len(file)), func(body io.Reader, size int64, _ bool) error { return copyChecked(&out, body, size) })
	return out.Bytes(), err
}

func TestNoDamageGoesUnnoticed(t *testing.T) {
	want := sample(t, "")
	random := rand.New(rand.NewPCG(1, 2))
	for _, entry := range []string{"", "snapshot"} {
		file := sample(t, entry)
		if got, err := contents(file); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("a whole snapshot reads wrongly: %v", err)
		}
		for range 300 {
			at, flipped := random.IntN(len(file)), bytes.Clone(file)
			flipped[at] ^= 1 << random.IntN(8)
			// A zip has bytes that mean nothing, such as its dates.
			if got, err := contents(flipped); err == nil && !bytes.Equal(got, want) {
				t.Fatalf("a flipped bit at %d passed", at)
			}
			if _, err := contents(file[:at]); err == nil {
				t.Fatalf("a cut at %d passed", at)
			}
		}
	}
}

func TestBadZipsAreRefused(t *testing.T) {
	plain := sample(t, "")
	size := uint64(len(plain))
	link := &zip.FileHeader{Name: "link", UncompressedSize64: size}
	link.SetMode(os.ModeSymlink)
	for _, c := range []struct {
		want    string
		entries []*zip.FileHeader
	}{
		{"0 entries", nil},
		{"2 entries", []*zip.FileHeader{{Name: "a"}, {Name: "b"}}},
		{"names a path", []*zip.FileHeader{{Name: "../a"}}},
		{"names a path", []*zip.FileHeader{{Name: "/a"}}},
		{"names a path", []*zip.FileHeader{{Name: `a\b`}}},
		{"names a path", []*zip.FileHeader{{Name: ".."}}},
		{"or a link", []*zip.FileHeader{link}},
		{"limit of 16 GiB", []*zip.FileHeader{{Name: "a", UncompressedSize64: MaxExpanded + 1}}},
		{"corrupt", []*zip.FileHeader{{Name: "larger than it says", UncompressedSize64: 512 + 32}}},
	} {
		var file bytes.Buffer
		archive := zip.NewWriter(&file)
		for _, header := range c.entries {
			header.CompressedSize64 = size
			w, err := archive.CreateRaw(header)
			if err != nil {
				t.Fatal(err)
			}
			_, _ = w.Write(plain)
		}
		_ = archive.Close()
		if _, err := contents(file.Bytes()); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestCheckReportsProgressAndCanBeCancelled(t *testing.T) {
	path := filepath.Join(t.TempDir(), "snapshot")
	if err := os.WriteFile(path, sample(t, "entry"), 0o600); err != nil {
		t.Fatal(err)
	}
	var last Progress
	if err := CheckSnapshot(t.Context(), path, func(p Progress) { last = p }); err != nil || last != (Progress{"verifying", 4128, 4128}) {
		t.Fatalf("ended at %v: %v", last, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := CheckSnapshot(ctx, path, nil); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	if _, err := ReadHead(path); err == nil {
		t.Fatal("a zip passed as a database")
	}
}

func TestNeedSpace(t *testing.T) {
	if some, all := NeedSpace(t.TempDir(), 1), NeedSpace(t.TempDir(), 1<<62); some != nil || !errors.Is(all, syscall.ENOSPC) {
		t.Fatalf("one byte: %v; 4 EiB: %v", some, all)
	}
}

func FuzzSnapshot(f *testing.F) {
	want := sample(f, "")
	f.Add(want)
	f.Add(sample(f, "entry"))
	f.Fuzz(func(t *testing.T, file []byte) {
		if got, err := contents(file); err == nil && !bytes.Equal(got, want) {
			t.Fatal("changed contents passed the checksum")
		}
	})
}
