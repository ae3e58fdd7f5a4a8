package scaffold

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestNothingIsOverwrittenAndNamesAreChecked(t *testing.T) {
	t.Chdir(t.TempDir())
	if name, err := Write("policies/no-ssh"); err != nil || name != "no-ssh" {
		t.Fatal(name, err)
	}
	source := filepath.Join("policies", "no-ssh", "main.go")
	if err := os.WriteFile(source, []byte("mine"), 0o644); err != nil {
		t.Fatal(err)
	}
	for dir, want := range map[string]string{
		"policies/no-ssh": "not an empty folder", source: "not an empty folder",
		"": "cannot name", "a b": "cannot name", "$(a)": "cannot name", "-a": "cannot name", "a.wasm": "cannot name",
	} {
		if _, err := Write(dir); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", dir, err, want)
		}
	}
	if kept, _ := os.ReadFile(source); string(kept) != "mine" {
		t.Errorf("main.go holds %q", kept)
	}
}
