// Package wgkey holds a node's WireGuard key, and proves to servers whose it is.
//
// A WireGuard key cannot sign, so a node could name another's as its own and
// push that node off the network. The key is therefore the X25519 form of an
// Ed25519 key (RFC 7748, section 4.1), which signs the node's name.
package wgkey

import (
	"crypto/ecdh"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"os"
	"path/filepath"
	"slices"

	"github.com/postern-project/postern/host/atomicfile"
)

// Public is a WireGuard public key. The zero value means none.
type Public [32]byte

// MarshalText spells the key as WireGuard's tools do.
func (k Public) MarshalText() ([]byte, error) { return base64.StdEncoding.AppendEncode(nil, k[:]), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (k *Public) UnmarshalText(text []byte) error {
	raw, err := base64.StdEncoding.AppendDecode(nil, text)
	if err != nil || len(raw) != len(k) {
		return errors.New("a WireGuard key is 32 bytes in base64")
	}
	*k = Public(raw)
	return nil
}

// An ID names a key on the wire without showing it.
type ID [16]byte

// ID returns the key's short name.
func (k Public) ID() ID {
	sum := sha256.Sum256(k[:])
	return ID(sum[:len(ID{})])
}

// Private never leaves its node.
type Private struct {
	signing ed25519.PrivateKey
	// Exchange is the key as WireGuard uses it.
	Exchange *ecdh.PrivateKey
}

// Ensure reads the key in the agent's directory. It makes one if that is
// missing or damaged, which loses nothing: each join tells the servers the key.
func Ensure(agentDir string) (Private, error) {
	path := filepath.Join(agentDir, "wireguard.key")
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Private{}, err
	}
	seed, err := base64.StdEncoding.AppendDecode(nil, text)
	if err != nil || len(seed) != ed25519.SeedSize {
		seed = make([]byte, ed25519.SeedSize)
		_, _ = rand.Read(seed) // never fails
		if err := atomicfile.Write(path, append(base64.StdEncoding.AppendEncode(nil, seed), '\n'), 0o600); err != nil {
			return Private{}, err
		}
	}
	scalar := sha512.Sum512(seed)
	exchange, err := ecdh.X25519().NewPrivateKey(scalar[:32])
	return Private{ed25519.NewKeyFromSeed(seed), exchange}, err
}

// Public returns the key that other nodes know this one by.
func (p Private) Public() Public { return Public(p.Exchange.PublicKey().Bytes()) }

func statement(node string) []byte { return []byte("postern WireGuard key of " + node) }

// Claim returns what a node sends when it joins: its signing key, and a signature of its name.
func (p Private) Claim(node string) []byte {
	return slices.Concat(p.signing.Public().(ed25519.PublicKey), ed25519.Sign(p.signing, statement(node)))
}

// Verify returns the key that a claim proves to be the node's.
func Verify(node string, claim []byte) (Public, error) {
	const size = ed25519.PublicKeySize
	if len(claim) < size || !ed25519.Verify(claim[:size], statement(node), claim[size:]) {
		return Public{}, fmt.Errorf("the WireGuard key of %s is not signed for that name", node)
	}
	// The key is the y of an Edwards point, little-endian, and X25519 wants (1+y)/(1-y).
	edwards := slices.Clone(claim[:size])
	slices.Reverse(edwards)
	edwards[0] &= 0x7f
	one, y := big.NewInt(1), new(big.Int).SetBytes(edwards)
	prime := new(big.Int).Sub(new(big.Int).Lsh(one, 255), big.NewInt(19))
	u := new(big.Int).ModInverse(new(big.Int).Sub(one, y), prime)
	if u == nil {
		return Public{}, fmt.Errorf("the WireGuard key of %s is not a usable key", node)
	}
	var key Public
	u.Mul(u, y.Add(y, one)).Mod(u, prime).FillBytes(key[:])
	slices.Reverse(key[:])
	return key, nil
}
