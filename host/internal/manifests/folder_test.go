package manifests

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func write(t *testing.T, dir, name, content string) {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
		t.Fatal(err)
	}
}

func sorted[V any](m map[string]V) string { return strings.Join(slices.Sorted(maps.Keys(m)), " ") }

func TestScanFindsManifestsAndNothingElse(t *testing.T) {
	dir, elsewhere := t.TempDir(), t.TempDir()
	for _, name := range []string{"a.yaml", "a.yaml.skip", "B.YML", "sub/c.json", "README.md", "a.yaml~", ".a.yaml.swp", ".#a.yaml", ".git/d.yaml"} {
		write(t, dir, name, "")
	}
	write(t, elsewhere, "e.yaml", "")
	if err := errors.Join(
		os.Symlink(elsewhere, filepath.Join(dir, "linked")), os.Symlink(dir, filepath.Join(dir, "sub", "loop")),
		os.Symlink("nowhere", filepath.Join(dir, "dangling.yaml")), syscall.Mkfifo(filepath.Join(dir, "pipe.yaml"), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	l := scan(dir)
	if got := sorted(l.files) + "; " + sorted(l.skipped) + "; " + sorted(l.faults); got != "B.YML a.yaml linked/e.yaml sub/c.json; a.yaml; dangling.yaml pipe.yaml" {
		t.Errorf("got %s", got)
	}
	if !l.lacks("gone.yaml") || l.lacks("dangling.yaml") || l.lacks("a.yaml") {
		t.Error("lacks is wrong")
	}
	if l := scan(filepath.Join(dir, "absent")); len(l.faults) > 0 {
		t.Errorf("an absent folder is a fault: %v", l.faults)
	}
}

func TestScanStopsAtItsLimitAndSaysSo(t *testing.T) {
	dir := t.TempDir()
	for i := range maxFiles + 1 {
		write(t, dir, fmt.Sprintf("%04d.yaml", i), "")
	}
	if l := scan(dir); len(l.files) != maxFiles || l.files["0000.yaml"] == nil || l.lacks("1000.yaml") || !strings.Contains(fmt.Sprint(l.faults), "more than 1000") {
		t.Errorf("%d files, and %v", len(l.files), l.faults)
	}
}

func TestWhatDisableNames(t *testing.T) {
	for name, want := range map[string]bool{
		"till": true, "till.yaml": true, "shop": true, "shop/": true, "shop/eu": true, "shop/eu/till": true, "shop/eu/till.yaml": true,
		"til": false, "sho": false, "eu": false, "yaml": false, "": false, ".": false, "/": false,
	} {
		if disables([]string{"other", name}, "shop/eu/till.yaml") != want {
			t.Errorf("disable: %q should be %v", name, want)
		}
	}
}

type oneServer struct{}

func (oneServer) Self() string   { return "a" }
func (oneServer) Live() []string { return []string{"a"} }

func TestAFileIsAppliedOnlyOnceItStaysTheSame(t *testing.T) {
	c := &controller{dir: t.TempDir(), servers: oneServer{}, log: slog.New(slog.DiscardHandler), files: map[string]*file{}}
	next := func() string {
		if !c.look() {
			return "wait"
		}
		return fmt.Sprint(c.plan(records{}).apply)
	}
	next()
	write(t, c.dir, "done.yaml", configMap)
	write(t, c.dir, "bad.yaml", "{")
	var got []string
	for i := range maxPostponed + 1 {
		write(t, c.dir, "growing.yaml", configMap+strings.Repeat("#", i))
		got = append(got, next())
	}
	got = append(got, next())
	if want := []string{"wait", "wait", "wait", "[done.yaml]", "[done.yaml growing.yaml]"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
