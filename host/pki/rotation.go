package pki

import (
	"bytes"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/client-go/util/keyutil"
)

const (
	// rotationFile is in a Bundle from its first rotation on.
	rotationFile = "rotation.json"
	// keptRotations bounds how far back a token's pin or a node's certificate is still recognised.
	keptRotations = 8
	stages        = 3
)

// A Step counts the changes to a Bundle. It is zero in a new cluster, and each rotation takes three.
type Step int

// A Stage says which authorities sign, and which are trusted.
type Stage int

// The stages, in their order. Servers and nodes that are one Step apart accept each other.
const (
	Settled   Stage = iota // there is one set of authorities
	Trusting               // the old sign, and both are trusted
	Reissuing              // the new sign, and both are trusted
)

// Stage returns the stage that the step leads to.
func (s Step) Stage() Stage { return Stage(s % stages) }

// Rotations counts those that are complete at this step.
func (s Step) Rotations() int { return int(s / stages) }

// rotation is what a Bundle remembers beside the files that programs read.
type rotation struct {
	Step Step `json:"step"`
	// Old and New are nil while Settled. Old holds no private key.
	Old Bundle `json:"old,omitempty"`
	New Bundle `json:"new,omitempty"`
	// The rest are newest first. Pinned holds each former content of ServerCAFile.
	Pinned [][]byte `json:"pinned,omitempty"`
	// Cross holds each server CA, signed by the one before it, for clients that know only that one.
	Cross [][]byte `json:"cross,omitempty"`
	// FormerAgentCAs signed the certificates of nodes that have been away since.
	FormerAgentCAs [][]byte `json:"formerAgentCAs,omitempty"`
}

func (b Bundle) rotation() (r rotation, err error) {
	if text, rotated := b[rotationFile]; rotated {
		if err = json.Unmarshal(text, &r); err == nil && (r.Step < 1 || r.Step.Stage() != Settled && (r.Old == nil || r.New == nil)) {
			err = errors.New("it is incomplete")
		}
	}
	if err != nil {
		return rotation{}, fmt.Errorf("%s: %w", rotationFile, err)
	}
	return r, nil
}

// Step returns how far a valid Bundle has been rotated.
func (b Bundle) Step() Step {
	r, _ := b.rotation()
	return r.Step
}

// Begin returns the first step of a rotation. The new authorities are those in given, which may be nil, and fresh ones for the rest.
func (b Bundle) Begin(given Bundle) (Bundle, error) {
	r, err := b.rotation()
	if err != nil {
		return nil, err
	}
	if r.Step.Stage() != Settled {
		return nil, errors.New("a rotation is under way")
	}
	if r.New, err = NewBundle(); err != nil {
		return nil, err
	}
	for _, name := range BundleFiles() {
		if content, ok := given[name]; ok {
			r.New[name] = content
		}
	}
	if err := r.New.Validate(); err != nil {
		return nil, err
	}
	next := maps.Clone(b)
	r.Old = Bundle{}
	for _, name := range BundleFiles() {
		if strings.HasSuffix(name, ".crt") {
			r.Old[name], next[name] = b[name], joinPEM(b[name], r.New[name])
		} else if bytes.Equal(publicPEM(b[name]), publicPEM(r.New[name])) {
			return nil, fmt.Errorf("%s is the key that is in use; leave it out to have a new one made", name)
		}
	}
	r.Old[serviceKeyFile] = publicPEM(b[serviceKeyFile])
	next[serviceKeyFile] = joinPEM(b[serviceKeyFile], publicPEM(r.New[serviceKeyFile]))
	return next.after(b, r)
}

// Advance returns the next step of the rotation that is under way.
func (b Bundle) Advance() (Bundle, error) {
	r, err := b.rotation()
	if err != nil {
		return nil, err
	}
	next := maps.Clone(r.New)
	switch r.Step.Stage() {
	case Settled:
		return nil, errors.New("no rotation is under way")
	case Trusting:
		cross, err := crossSign(b, r.New)
		if err != nil {
			return nil, err
		}
		r.Cross = prepend(r.Cross, cross, keptRotations)
		for name, old := range r.Old {
			next[name] = joinPEM(next[name], old)
		}
	case Reissuing:
		r.FormerAgentCAs = prepend(r.FormerAgentCAs, r.Old[agentCAName+".crt"], keptRotations)
		r.Old, r.New = nil, nil
	}
	return next.after(b, r)
}

// after completes b as the step that follows former.
func (b Bundle) after(former Bundle, r rotation) (_ Bundle, err error) {
	r.Step++
	r.Pinned = prepend(r.Pinned, former[ServerCAFile], stages*keptRotations)
	if b[rotationFile], err = json.Marshal(r); err != nil {
		return nil, err
	}
	return b, b.Validate()
}

func prepend(list [][]byte, first []byte, limit int) [][]byte {
	return append([][]byte{first}, list[:min(len(list), limit-1)]...)
}

// joinPEM keeps the order, since programs sign with the first entry of a file and trust them all.
func joinPEM(first, second []byte) []byte {
	return slices.Concat(bytes.TrimSpace(first), []byte("\n"), second)
}

// publicPEM returns the public half of each key in a valid file.
func publicPEM(keyFile []byte) (text []byte) {
	keys, _ := keyutil.ParsePublicKeysPEM(keyFile)
	for _, key := range keys {
		der, _ := x509.MarshalPKIXPublicKey(key)
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: keyutil.PublicKeyBlockType, Bytes: der})...)
	}
	if len(keys) == 0 { // Kubernetes knows only RSA and ECDSA, but a CA's key may be another kind
		return keyFile
	}
	return text
}

// crossSign has the old server CA vouch for the new. That gives the old key no power over anyone who trusts only the new.
func crossSign(old, next Bundle) ([]byte, error) {
	signer, err := parseCA(serverCAName, old[ServerCAFile], old[serverCAName+".key"])
	if err != nil {
		return nil, err
	}
	cert, err := ParseCert(next[ServerCAFile])
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		RawSubject: cert.RawSubject, SubjectKeyId: cert.SubjectKeyId, AuthorityKeyId: signer.Cert.SubjectKeyId,
		NotBefore: cert.NotBefore, NotAfter: cert.NotAfter, KeyUsage: cert.KeyUsage, BasicConstraintsValid: true, IsCA: true,
	}, signer.Cert, cert.PublicKey, signer.key)
	if err != nil {
		return nil, fmt.Errorf("sign the new server CA with the old: %w", err)
	}
	return encodeCert(der), nil
}
