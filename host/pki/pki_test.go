package pki

import (
	"crypto/x509"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func written(t *testing.T) (string, Bundle) {
	t.Helper()
	dir, bundle := t.TempDir(), must(NewBundle())
	if err := bundle.Write(dir); err != nil {
		t.Fatal(err)
	}
	return dir, bundle
}

func TestALostKeyIsDamageNotAFreshStart(t *testing.T) {
	if _, err := ReadBundle(t.TempDir()); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("empty directory: %v", err)
	}
	dir, bundle := written(t)
	if !must(ReadBundle(dir)).Equal(bundle) {
		t.Error("the bundle read back differs")
	}
	if err := os.Remove(filepath.Join(dir, "client-ca.key")); err != nil {
		t.Fatal(err)
	}
	if _, err := ReadBundle(dir); err == nil || errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), "client-ca.key") {
		t.Errorf("with a key lost: %v", err)
	}
}

func TestKeeperIssuesOnlyWhenNeededAndKeepsTheKey(t *testing.T) {
	dir, _ := written(t)
	a, keeper := must(Open(dir)), NewKeeper(dir, 0, slog.New(slog.DiscardHandler))
	ensure := func(ca *CA, hosts ...string) *x509.Certificate {
		return must(keeper.Ensure("leaf", ca, Spec{CommonName: "leaf", Hosts: hosts, Server: true})).Certificate().Leaf
	}
	first := ensure(a.Server, "a.example", "192.0.2.1")
	if !ensure(a.Server, "192.0.2.1", "a.example").Equal(first) {
		t.Error("issued again though nothing changed")
	}
	if err := ensure(a.Server, "b.example").VerifyHostname("b.example"); err != nil {
		t.Error(err)
	}
	moved := ensure(a.NodeServing, "b.example")
	if a.NodeServing.Verify(moved, x509.ExtKeyUsageServerAuth) != nil || a.Server.Verify(moved, x509.ExtKeyUsageServerAuth) == nil {
		t.Error("want the certificate valid under its new authority alone")
	}
	told := 0
	keeper.OnRenew(func() { told++ })
	must(keeper.Rotate())
	rotated := must(ParseCert(must(os.ReadFile(filepath.Join(dir, "leaf.crt")))))
	if told != 1 || rotated.Equal(moved) || string(rotated.RawSubjectPublicKeyInfo) != string(first.RawSubjectPublicKeyInfo) {
		t.Errorf("want one new certificate for the same key; listeners were told %d times", told)
	}
}

func TestInventoryFindsEachProblem(t *testing.T) {
	dir, _ := written(t)
	leaves := t.TempDir()
	must(NewKeeper(leaves, 60*time.Hour, slog.New(slog.DiscardHandler)).Ensure("leaf", must(Open(dir)).Client, Spec{Client: true}))
	for hours, want := range map[time.Duration]string{-2: "not valid yet", 0: "", 45: "", 55: "overdue", 61: "expired"} {
		got := must(Inventory(time.Now().Add(hours*time.Hour), leaves, filepath.Join(dir, "absent")))[0].Problem
		if !strings.Contains(got, want) || (want == "") != (got == "") {
			t.Errorf("after %d hours: %q, want %q", int(hours), got, want)
		}
	}
}
