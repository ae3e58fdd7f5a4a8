package artifact

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/postern-project/postern/host/textfile"
)

const (
	maxSignatures = 32
	// maxDocument bounds a manifest, a bundle and a signed payload.
	maxDocument = 128 << 10

	inTotoType      = "application/vnd.in-toto+json"
	cosignPredicate = "https://sigstore.dev/cosign/sign/v1"
	cosignType      = "cosign container image signature"
)

// fileSuffixes follow a module's file name in the names of its signatures.
var fileSuffixes = []string{".sigstore.json", ".bundle", ".sig"}

// Signature is one of the three things that cosign makes with a key.
type Signature struct {
	Value []byte `json:"value"`
	// Payload is nil if the module itself was signed. Otherwise it names what was signed by its digest.
	Payload []byte `json:"payload,omitempty"`
	// Envelope is set if Payload is an in-toto statement in a DSSE envelope, not a simple-signing document.
	Envelope bool `json:"envelope,omitempty"`
}

// message returns the bytes that the key signed.
func (s Signature) message(binary []byte) []byte {
	switch {
	case s.Envelope:
		return fmt.Appendf(nil, "DSSEv1 %d %s %d %s", len(inTotoType), inTotoType, len(s.Payload), s.Payload)
	case s.Payload != nil:
		return s.Payload
	}
	return binary
}

// subjects returns what the payload approves. An attestation, such as a scan's result, approves nothing.
func (s Signature) subjects() (digests []digest.Digest) {
	var payload struct {
		PredicateType string
		Subject       []struct{ Digest struct{ SHA256 string } }
		Critical      struct {
			Type  string
			Image struct {
				Digest digest.Digest `json:"docker-manifest-digest"`
			}
		}
	}
	switch err := json.Unmarshal(s.Payload, &payload); {
	case err != nil:
	case s.Envelope && payload.PredicateType == cosignPredicate:
		for _, subject := range payload.Subject {
			digests = append(digests, digest.NewDigestFromEncoded(digest.SHA256, subject.Digest.SHA256))
		}
	case !s.Envelope && payload.Critical.Type == cosignType:
		digests = append(digests, payload.Critical.Image.Digest)
	}
	return digests
}

// parseSignature reads a Sigstore bundle, cosign 2's own bundle, or a signature in base64.
func parseSignature(text []byte) (Signature, error) {
	if value, err := base64.StdEncoding.DecodeString(strings.TrimSpace(string(text))); err == nil && len(value) > 0 {
		return Signature{Value: value}, nil
	}
	var bundle struct {
		Base64Signature  []byte
		MessageSignature struct{ Signature []byte }
		DSSEEnvelope     struct {
			Payload    []byte
			Signatures []struct{ Sig []byte }
		}
	}
	switch err := json.Unmarshal(text, &bundle); {
	case err != nil:
	case len(bundle.DSSEEnvelope.Signatures) > 0:
		return Signature{Value: bundle.DSSEEnvelope.Signatures[0].Sig, Payload: bundle.DSSEEnvelope.Payload, Envelope: true}, nil
	case len(bundle.MessageSignature.Signature) > 0:
		return Signature{Value: bundle.MessageSignature.Signature}, nil
	case len(bundle.Base64Signature) > 0:
		return Signature{Value: bundle.Base64Signature}, nil
	}
	return Signature{}, errors.New("it is neither a bundle nor a signature that cosign wrote")
}

// ReadSignatures sets the signatures to those in the files beside the module's, at path.
func (a *Artifact) ReadSignatures(path string) {
	a.Signatures, a.SignatureError = nil, ""
	for _, suffix := range fileSuffixes {
		if err := a.AddSignature(path + suffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
			a.SignatureError = cmp.Or(a.SignatureError, err.Error())
		}
	}
}

// AddSignature adds the signature in a file that cosign sign-blob wrote.
func (a *Artifact) AddSignature(path string) error {
	// A pipe would hang the reader.
	if info, err := os.Stat(path); err != nil {
		return err
	} else if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	text, err := textfile.Read(path, maxDocument)
	if err != nil {
		return err
	}
	signature, err := parseSignature(text)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	a.Signatures = append(a.Signatures, signature)
	return nil
}
