package wgkey

import (
	"os"
	"path/filepath"
	"testing"
)

func ensure(t testing.TB, dir string) Private {
	t.Helper()
	key, err := Ensure(dir)
	if err != nil {
		t.Fatal(err)
	}
	return key
}

func TestAClaimProvesTheKeyForOneNameAlone(t *testing.T) {
	for range 20 {
		key := ensure(t, t.TempDir())
		if got, err := Verify("a", key.Claim("a")); err != nil || got != key.Public() {
			t.Fatalf("got %x, %v; want %x", got, err, key.Public())
		}
		if _, err := Verify("b", key.Claim("a")); err == nil {
			t.Fatal("another node could repeat the claim")
		}
	}
}

func TestAKeyStaysUnlessItsFileIsDamaged(t *testing.T) {
	dir := t.TempDir()
	first := ensure(t, dir).Public()
	if ensure(t, dir).Public() != first {
		t.Error("the key changed")
	}
	if err := os.WriteFile(filepath.Join(dir, "wireguard.key"), []byte("AAAA"), 0o600); err != nil {
		t.Fatal(err)
	}
	if second := ensure(t, dir).Public(); second == first || ensure(t, dir).Public() != second {
		t.Error("a damaged key was not replaced once")
	}
}

func FuzzVerify(f *testing.F) {
	f.Add(ensure(f, f.TempDir()).Claim("a"))
	neutral := make([]byte, 96) // this point verifies any statement, and has no X25519 form
	neutral[0], neutral[32] = 1, 1
	f.Add(neutral)
	f.Fuzz(func(t *testing.T, claim []byte) {
		if key, err := Verify("a", claim); err == nil && len(claim) != 96 {
			t.Errorf("%d bytes gave the key %x", len(claim), key)
		}
	})
}
