package artifact

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/postern-project/postern/host/textfile"
)

// The ways in which a module fails [Keys.Verify].
var (
	ErrUnsigned      = errors.New("it is not signed, and policy-keys is set")
	ErrWronglySigned = errors.New("it is not signed with a key in policy-keys, or has changed since it was signed")
)

// algorithms are cosign's. Each fits one type of key.
var algorithms = []x509.SignatureAlgorithm{x509.ECDSAWithSHA256, x509.ECDSAWithSHA384, x509.ECDSAWithSHA512, x509.SHA256WithRSA, x509.PureEd25519}

// Keys are public keys in DER.
type Keys [][]byte

// ReadKeys reads PEM files, each of one public key or more.
func ReadKeys(paths []string) (keys Keys, err error) {
	for _, path := range paths {
		text, err := textfile.Read(path, maxDocument)
		if err != nil {
			return nil, fmt.Errorf("policy-keys: %w", err)
		}
		before := len(keys)
		for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
			if _, err := x509.ParsePKIXPublicKey(block.Bytes); err != nil {
				return nil, fmt.Errorf("policy-keys: %s holds a %q, which is no public key; name the cosign.pub file", path, block.Type)
			}
			keys = append(keys, block.Bytes)
		}
		if found := len(keys) - before; found == 0 || found != bytes.Count(text, []byte("-----BEGIN")) {
			return nil, fmt.Errorf("policy-keys: %s is not a whole public key in PEM; name the cosign.pub file", path)
		}
	}
	return keys, nil
}

// Verify returns nil if one of the keys signed the module, or a manifest that names it.
func (k Keys) Verify(a Artifact) error {
	module := digest.FromBytes(a.Binary)
	names := []digest.Digest{module}
	if layer, err := moduleLayer(a.Manifest); err == nil && layer.Digest == module {
		names = append(names, digest.FromBytes(a.Manifest))
	}
	for _, s := range a.Signatures {
		about := s.Payload == nil && !s.Envelope || slices.ContainsFunc(s.subjects(), func(d digest.Digest) bool { return slices.Contains(names, d) })
		if about && k.signed(s.message(a.Binary), s.Value) {
			return nil
		}
	}
	switch {
	case a.SignatureError != "":
		return fmt.Errorf("its signature cannot be read, and policy-keys is set: %s", a.SignatureError)
	case len(a.Signatures) > 0:
		return ErrWronglySigned
	case a.Manifest != nil:
		return fmt.Errorf("%w; sign it with cosign sign", ErrUnsigned)
	}
	return fmt.Errorf("%w; sign it with cosign sign-blob --bundle FILE.wasm.sigstore.json", ErrUnsigned)
}

func (k Keys) signed(message, signature []byte) bool {
	return slices.ContainsFunc(k, func(der []byte) bool {
		key, _ := x509.ParsePKIXPublicKey(der) // ReadKeys has checked it
		holder := x509.Certificate{PublicKey: key}
		return slices.ContainsFunc(algorithms, func(a x509.SignatureAlgorithm) bool { return holder.CheckSignature(a, message, signature) == nil })
	})
}
