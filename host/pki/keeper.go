package pki

import (
	"context"
	"crypto"
	"crypto/tls"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/background"
)

// Keeper keeps a server's certificates on disk, and renews them before they expire.
// Renewal keeps the key, so a program that rereads both files never sees a mismatched pair.
type Keeper struct {
	dir      string
	lifetime time.Duration
	log      *slog.Logger

	mu      sync.Mutex // guards leaves and renewed, and serialises writes to the files
	leaves  map[string]*Leaf
	renewed []func()
}

// Leaf is a kept certificate.
type Leaf struct {
	CertFile, KeyFile string
	CA                *CA
	spec              Spec
	current           atomic.Pointer[tls.Certificate]
}

// Certificate returns the newest certificate. Call it at each handshake.
func (l *Leaf) Certificate() *tls.Certificate { return l.current.Load() }

// NewKeeper keeps certificates in dir. A lifetime of zero means DefaultLifetime.
func NewKeeper(dir string, lifetime time.Duration, log *slog.Logger) *Keeper {
	if lifetime == 0 {
		lifetime = DefaultLifetime
	}
	return &Keeper{dir: dir, lifetime: lifetime, log: log, leaves: map[string]*Leaf{}}
}

// Ensure keeps NAME.crt and NAME.key. It issues them anew if they are missing,
// damaged, due, from another authority, or say something else than spec.
func (k *Keeper) Ensure(name string, ca *CA, spec Spec) (*Leaf, error) {
	if spec.Lifetime == 0 {
		spec.Lifetime = k.lifetime
	}
	base := filepath.Join(k.dir, name)
	leaf := &Leaf{CertFile: base + ".crt", KeyFile: base + ".key", CA: ca, spec: spec}
	k.mu.Lock()
	defer k.mu.Unlock()
	pair, err := tls.LoadX509KeyPair(leaf.CertFile, leaf.KeyFile)
	if err == nil && spec.describes(pair.Leaf) {
		leaf.current.Store(&pair)
	}
	if leaf.due(time.Now()) {
		if err := leaf.issue(); err != nil {
			return nil, err
		}
	}
	k.leaves[name] = leaf
	return leaf, nil
}

// OnRenew has f called after each round that renewed something.
func (k *Keeper) OnRenew(f func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.renewed = append(k.renewed, f)
}

// Rotate renews every certificate now, and returns their names.
func (k *Keeper) Rotate() ([]string, error) {
	return k.renew(func(*Leaf) bool { return true })
}

// RenewDue renews the certificates that are due, or from an authority that no longer signs.
func (k *Keeper) RenewDue() error {
	_, err := k.renew(func(l *Leaf) bool { return l.due(time.Now()) })
	return err
}

// Run renews certificates as they fall due, until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	// Polling the wall clock, unlike one long timer, copes with suspend and with a clock that is set late.
	for background.Pause(ctx, min(time.Minute, k.lifetime/20)) {
		if err := k.RenewDue(); err != nil {
			k.log.Error("Cannot renew a certificate; trying again", "error", err)
		}
	}
}

func (k *Keeper) renew(chosen func(*Leaf) bool) (names []string, err error) {
	k.mu.Lock()
	for _, name := range slices.Sorted(maps.Keys(k.leaves)) {
		if leaf := k.leaves[name]; chosen(leaf) {
			if err = leaf.issue(); err != nil {
				break
			}
			names = append(names, name)
		}
	}
	listeners := k.renewed
	k.mu.Unlock()
	if len(names) > 0 {
		k.log.Info("Renewed certificates", "names", names)
		for _, f := range listeners {
			f()
		}
	}
	return names, err
}

func (l *Leaf) due(now time.Time) bool {
	current := l.Certificate()
	return current == nil || now.Before(current.Leaf.NotBefore) || now.After(RenewAt(current.Leaf)) ||
		current.Leaf.NotAfter.After(now.Add(l.spec.Lifetime+backdate)) || current.Leaf.CheckSignatureFrom(l.CA.Current().Cert) != nil
}

func (l *Leaf) issue() error {
	key, keyPEM, err := EnsureKey(l.KeyFile)
	if err != nil {
		return err
	}
	certPEM, err := l.CA.Sign(key.Public(), l.spec)
	if err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return err
	}
	if err := atomicfile.Write(l.CertFile, certPEM, 0o600); err != nil {
		return err
	}
	l.current.Store(&pair)
	return nil
}

// EnsureKey returns the private key at path, and makes one if it is missing or damaged.
func EnsureKey(path string) (key crypto.Signer, keyPEM []byte, err error) {
	keyPEM, err = os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	if key, err = ParseKey(keyPEM); err == nil {
		return key, keyPEM, nil
	}
	if key, keyPEM, err = NewKey(); err != nil {
		return nil, nil, err
	}
	return key, keyPEM, atomicfile.Write(path, keyPEM, 0o600)
}
