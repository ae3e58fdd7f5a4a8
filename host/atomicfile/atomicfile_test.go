package atomicfile

import (
	"os"
	"path/filepath"
	"testing"
)

func TestWriteReplacesContentAndModeAndLeavesNothingElse(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "file")
	for content, mode := range map[string]os.FileMode{"first": 0o600, "second": 0o666} {
		if err := Write(path, []byte(content), mode); err != nil {
			t.Fatal(err)
		}
		got, _ := os.ReadFile(path)
		info, err := os.Stat(path)
		if err != nil || string(got) != content || info.Mode() != mode {
			t.Errorf("read %q, %v, %v; want %q, %v", got, info, err, content, mode)
		}
	}
	if err := Write(filepath.Dir(path), nil, 0o600); err == nil {
		t.Error("a directory was overwritten")
	}
	for _, dir := range []string{filepath.Dir(path), filepath.Dir(filepath.Dir(path))} {
		if entries, _ := os.ReadDir(dir); len(entries) != 1 {
			t.Errorf("%s holds %v", dir, entries)
		}
	}
}
