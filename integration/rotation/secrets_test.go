//go:build linux

package rotation

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/encryption"
	"github.com/postern-project/postern/integration/lab"
)

var encryptionSteps = []string{"to read with the new key", "to write Secrets in the new way", "Rewriting ", "Compacting and defragmenting", "Dropped the keys"}

var (
	rotateKeys = rotation{name: "rotate-keys", args: []string{"secrets-encrypt", "rotate-keys"}, steps: encryptionSteps, before: storedAnew(true)}
	// TestALoneServerEncryptsAndGoesBack has these two in the short run.
	enableEncryption  = rotation{name: "enable", args: []string{"secrets-encrypt", "enable"}, steps: encryptionSteps, before: storedAnew(true), onlyWithKill: true}
	disableEncryption = rotation{name: "disable", args: []string{"secrets-encrypt", "disable"}, steps: encryptionSteps[1:], before: storedAnew(false), onlyWithKill: true}
)

func encryptionOf(t *testing.T, s *lab.Server) encryption.Status {
	t.Helper()
	return postern[encryption.Status](t, s, "secrets-encrypt", "status")
}

// trace is what a Secret that is stored as status says leaves in a snapshot.
func trace(status encryption.Status) string {
	if !status.Enabled {
		return marker
	}
	return fmt.Sprintf("k8s:enc:%s:v1:%s:", status.Keys[0].Provider, status.ActiveKey)
}

// wantOnly checks that every byte of a new snapshot, free pages included, is without Secrets as they were before.
func wantOnly(t *testing.T, s *lab.Server, before encryption.Status, enabled bool) {
	t.Helper()
	now := encryptionOf(t, s)
	if now.Enabled != enabled || now.Stage != "reencrypt_finished" || !now.HashMatch || now.ActiveKey == before.ActiveKey ||
		enabled && (len(now.Keys) != 1 || now.InTheClear > 0) || !enabled && len(now.Keys) > 0 || now.UnderOtherKeys > 0 {
		t.Fatalf("the status on %s went from %+v to %+v", s.Host.Name, before, now)
	}
	content := read(t, save(t, s))
	if !strings.Contains(content, trace(now)) || strings.Contains(content, trace(before)) || enabled && strings.Contains(content, marker) {
		t.Fatalf("a new snapshot of %s holds %q %d times, and %q %d times", s.Host.Name,
			trace(before), strings.Count(content, trace(before)), trace(now), strings.Count(content, trace(now)))
	}
}

func storedAnew(enabled bool) func(*testing.T, *cluster) func() {
	return func(t *testing.T, c *cluster) func() {
		c.wantNothingLost(t)
		before := encryptionOf(t, c.servers[0])
		if !strings.Contains(read(t, save(t, c.servers[0])), trace(before)) {
			t.Fatal("the search does not find the Secrets that are there")
		}
		return func() {
			for _, s := range c.servers {
				wantOnly(t, s, before, enabled)
			}
		}
	}
}

func TestALoneServerEncryptsAndGoesBack(t *testing.T) {
	t.Parallel()
	host := lab.New(t).Host(t, "lone")
	s := host.StartServer(t, bare...)
	secrets, names := s.Client(t).CoreV1().Secrets("default"), []string{}
	// More than one page of them, with one that is immutable and one that is only in the history.
	for n := range 150 {
		secret := secretNamed(fmt.Sprint("secret-", n))
		secret.Immutable = new(n == 1)
		lab.Eventually(t, "a Secret", func() error {
			_, err := secrets.Create(t.Context(), secret, metav1.CreateOptions{})
			return err
		})
		names = append(names, secret.Name)
	}
	must(t, secrets.Delete(t.Context(), names[0], metav1.DeleteOptions{}))
	names = names[1:]
	inTheClear := encryptionOf(t, s)
	if inTheClear.InTheClear != len(names) || !strings.Contains(read(t, save(t, s)), marker+"secret-0") {
		t.Fatalf("the Secrets do not begin in the clear: %+v", inTheClear)
	}
	host.Postern(t, "secrets-encrypt", "rotate-keys").Fails(t, "postern secrets-encrypt enable")

	s.Restart(t, "--secrets-encryption", "--secrets-encryption-provider=secretbox")
	s.WaitLog(t, "Every Secret is encrypted")
	wantOnly(t, s, inTheClear, true)
	encrypted := encryptionOf(t, s)
	if key := encrypted.Keys[0]; key.Provider != "secretbox" || key.Secrets != len(names) {
		t.Fatalf("%+v", encrypted)
	}
	if said := host.Postern(t, "secrets-encrypt", "status").OK(t); !strings.HasPrefix(said, "Encryption Status: Enabled\nCurrent Rotation Stage: reencrypt_finished\n") {
		t.Errorf("a script for k3s would wait for ever on:\n%s", said)
	}
	host.Postern(t, "secrets-encrypt", "disable").OK(t)
	wantOnly(t, s, encrypted, false)

	host.Postern(t, "token", "rotate", "--token="+lab.Token, "--new-token=the-second-token").OK(t)
	s.Stop(t)
	host.Build = lab.Release
	released := host.StartServer(t, with(bare, "--token=the-second-token")...)
	must(t, holds(t.Context(), released.Client(t), names))
}
