package bootstrap

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

func newIdentity(t *testing.T, password string) *Identity {
	t.Helper()
	bundle, err := pki.NewBundle()
	if err != nil {
		t.Fatal(err)
	}
	return &Identity{Bundle: bundle, Secrets: token.Secrets{Server: password, Agent: "agent of " + password}}
}

func TestOnlyTheServerTokenOpensASeal(t *testing.T) {
	id := newIdentity(t, "right")
	sealed, err := id.Seal()
	if err != nil {
		t.Fatal(err)
	}
	opened, err := Unseal(sealed, token.Full(id.Bundle[pki.ServerCAFile], token.ServerUser, "right"))
	if err != nil || !opened.Bundle.Equal(id.Bundle) || opened.Secrets != id.Secrets {
		t.Fatalf("the seal did not give back what went in: %v", err)
	}
	if _, err := Unseal(sealed, token.Token{Password: id.Secrets.Agent}); !errors.Is(err, ErrWrongToken) {
		t.Errorf("with the agent token: %v", err)
	}
	for change, want := range map[[2]string]string{
		{`"format":1`, `"format":3`}:                    "newer than this release",
		{`"memoryKiB":32768`, `"memoryKiB":4000000000`}: "out of range",
		{`"passes":4`, `"passes":0`}:                    "out of range",
	} {
		_, err := Unseal(bytes.Replace(sealed, []byte(change[0]), []byte(change[1]), 1), token.Token{Password: "right"})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", change[1], err, want)
		}
	}
}

func TestReplacedKeysAreKeptWithTheirToken(t *testing.T) {
	dir := datadir.Dir(t.TempDir())
	first, second := newIdentity(t, "first"), newIdentity(t, "second")
	if err := errors.Join(first.Write(dir, 1), second.Write(dir, 2), second.Write(dir, 2)); err != nil {
		t.Fatal(err)
	}
	if now, err := Read(dir); err != nil || !now.Bundle.Equal(second.Bundle) || now.Secrets != second.Secrets {
		t.Fatalf("the second identity is not in place: %v", err)
	}
	old := dir.TLS() + "-old-2"
	kept, err := pki.ReadBundle(old)
	keptToken, tokenErr := readToken(filepath.Join(old, "token"))
	if err != nil || tokenErr != nil || !kept.Equal(first.Bundle) || keptToken.Password != "first" {
		t.Fatalf("the first identity was not kept: %v, %v", err, tokenErr)
	}
	if info, err := os.Stat(dir.TokenFile()); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatalf("others can read the token: %v, %v", info, err)
	}
}

func TestEachClusterSettingIsComparedByName(t *testing.T) {
	settings := func(args ...string) Settings {
		cfg, err := config.Parse(config.RoleServer, args...)
		if err != nil {
			t.Fatal(err)
		}
		return SettingsOf(cfg)
	}
	base := settings()
	for key, value := range map[string]string{
		ModeKey: "pod", "cluster-cidr": "10.52.0.0/16", "service-cidr": "10.53.0.0/16",
		"cluster-dns": "10.43.0.53", "cluster-domain": "example.test", "flannel-backend": "none",
	} {
		if got := settings("--"+key+"="+value).Differences(base, "there"); !strings.Contains(got, key+` is "`+value+`" here`) {
			t.Errorf("%s: %q", key, got)
		}
	}
	newer := settings("--debug")
	newer["added-later"] = "x"
	if got := newer.Differences(base, "there") + base.Differences(newer, "there"); got != "" {
		t.Errorf("equal settings differ: %s", got)
	}
}

func FuzzEnvelope(f *testing.F) {
	f.Add([]byte(`{"format":1,"passes":4,"memoryKiB":32768,"salt":"AA==","ciphertext":"AA=="}`))
	f.Fuzz(func(t *testing.T, sealed []byte) {
		if e, err := parseEnvelope(sealed); err == nil && (e.Passes == 0 || uint64(e.Passes)*uint64(e.MemoryKiB) > 4<<20) {
			t.Fatalf("accepted a cost of %d passes over %d KiB", e.Passes, e.MemoryKiB)
		}
	})
}

func TestAChangeThatWasCutShortIsFinished(t *testing.T) {
	dir := datadir.Dir(t.TempDir())
	first, second := newIdentity(t, "first"), newIdentity(t, "second")
	second.history.retire("first", time.Now())
	err := errors.Join(first.Write(dir, 1), writeJSON(journalFile(dir), journal{second.contents(), "second"}),
		os.WriteFile(filepath.Join(dir.TLS(), pki.ServerCAFile), second.Bundle[pki.ServerCAFile], 0o600), finishReplacing(dir))
	if now, readErr := Read(dir); err != nil || readErr != nil || !now.equal(second) {
		t.Fatalf("the second identity is not in place: %v, %v", err, readErr)
	}
	kept, _ := filepath.Glob(filepath.Join(FormerTokensDir(dir), "*"))
	if len(kept) != 1 {
		t.Fatalf("kept %v", kept)
	}
	if former, err := readToken(kept[0]); err != nil || former.Password != "first" {
		t.Fatalf("the first token was not kept: %v", err)
	}
}
