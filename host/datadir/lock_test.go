package datadir

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

func TestOnlyOneHolderAtATime(t *testing.T) {
	path := t.TempDir()
	first, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := Open(path); !errors.Is(err, ErrInUse) || !strings.Contains(err.Error(), strconv.Itoa(os.Getpid())) {
		t.Errorf("second Open: %v; want ErrInUse with the holder's pid", err)
	}
	_ = first.Close()
	second, err := Open(path)
	if err != nil {
		t.Fatalf("Open after Close: %v", err)
	}
	_ = second.Close()
}

func TestFormatIsCheckedAndNeverOverwritten(t *testing.T) {
	for content, cause := range map[string]string{strconv.Itoa(Format + 1): "newer than this release", "junk": "does not hold a format version"} {
		file := filepath.Join(t.TempDir(), "format")
		if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Open(filepath.Dir(file)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("format %s: %v; want %q", content, err, cause)
		}
		if after, _ := os.ReadFile(file); string(after) != content {
			t.Errorf("format %s became %s", content, after)
		}
	}
}
