package certfile

import (
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/pki"
)

var quiet = slog.New(slog.DiscardHandler)

func issue(t *testing.T, name string) *pki.Leaf {
	t.Helper()
	ca, err := pki.DeriveCA("test", [32]byte{})
	if err != nil {
		t.Fatal(err)
	}
	leaf, err := pki.NewKeeper(t.TempDir(), time.Hour, quiet).Ensure(name, ca, pki.Spec{CommonName: name})
	if err != nil {
		t.Fatal(err)
	}
	return leaf
}

func rewrite(t *testing.T, from, to string, edit func(string) string) {
	t.Helper()
	text, err := os.ReadFile(from)
	if err == nil {
		err = os.WriteFile(to, []byte(edit(string(text))), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestAPairIsReplacedOnlyWhenWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, next := issue(t, "old"), issue(t, "next")
		pair, err := OpenPair("tls-cert-file", old.CertFile, old.KeyFile, quiet)
		if err != nil {
			t.Fatal(err)
		}
		expect := func(after time.Duration, name string, healthy bool, detail string) {
			t.Helper()
			time.Sleep(after)
			if got, item := pair.Get().Leaf.Subject.CommonName, pair.Health(); got != name || item.Healthy != healthy || !strings.Contains(item.Detail, detail) {
				t.Fatalf("have %s and %+v, want %s, healthy %t, %q", got, item, name, healthy, detail)
			}
		}
		windows := func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }
		rewrite(t, next.CertFile, old.CertFile, windows)
		expect(rereadAfter, "old", false, "stays in use")
		rewrite(t, next.KeyFile, old.KeyFile, windows)
		expect(rereadAfter, "next", true, "expires")
		expect(2*time.Hour, "next", false, "expired")
		_ = os.Remove(old.KeyFile)
		expect(rereadAfter, "next", false, "no such file")
	})
}

func TestAWrongFileIsNamed(t *testing.T) {
	leaf := issue(t, "leaf")
	if _, err := OpenPool("agent-ca-file", leaf.KeyFile, quiet); err == nil || !strings.Contains(err.Error(), "agent-ca-file: "+leaf.KeyFile) {
		t.Errorf("a key as a CA: %v", err)
	}
	if _, err := OpenPair("tls-cert-file", leaf.KeyFile, leaf.CertFile, quiet); err == nil {
		t.Error("swapped files were taken")
	}
}
