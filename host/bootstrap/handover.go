package bootstrap

import (
	"crypto/ecdh"
	"crypto/hpke"
	"errors"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/token"
)

// A new server token reaches the running servers inside the seal that it opens, encrypted to a key
// that each made for this one rotation. Those keys are never in the datastore, and are deleted
// afterwards, so nothing that the old token opens leads to the new one.

const handoverInfo = "postern server token"

var handoverKEM = hpke.DHKEM(ecdh.X25519())

func handoverFile(dir datadir.Dir) string { return dir.Path("server", "handover.key") }

// handoverKey is one half of a server's key: the private one on its disk, the public one in the datastore.
type handoverKey struct {
	Rotation string `json:"rotation"`
	Key      []byte `json:"key"`
}

// takeOver returns the token that sealed hands to the server in dir, or "".
func takeOver(sealed []byte, dir datadir.Dir) (string, error) {
	var own handoverKey
	if found, err := readJSON(handoverFile(dir), &own); !found {
		return "", err
	}
	key, err := handoverKEM.NewPrivateKey(own.Key)
	if err != nil {
		return "", err
	}
	e, err := parseEnvelope(sealed)
	for _, ciphertext := range e.Handover {
		if password, err := hpke.Open(key, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(handoverInfo), ciphertext); err == nil {
			return string(password), nil
		}
	}
	return "", err
}

// unsealAt is Unseal for the server in dir, which may not have seen the latest rotation of its token yet.
func unsealAt(dir datadir.Dir, sealed []byte, with token.Token) (*Identity, error) {
	switch next, err := takeOver(sealed, dir); {
	case err != nil:
		return nil, err
	case next != "":
		id, err := Unseal(sealed, token.Token{CAHash: with.CAHash, Password: next})
		if !errors.Is(err, ErrWrongToken) {
			return id, err
		}
	}
	return Unseal(sealed, with)
}
