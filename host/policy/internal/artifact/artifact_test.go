package artifact

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newKey(t *testing.T) (sign func(Signature, []byte) []Signature, public []byte) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	public, err = x509.MarshalPKIXPublicKey(&key.PublicKey)
	must(t, err)
	return func(s Signature, binary []byte) []Signature {
		sum := sha256.Sum256(s.message(binary))
		s.Value, err = ecdsa.SignASN1(rand.Reader, key, sum[:])
		must(t, err)
		return []Signature{s}
	}, public
}

// The end-to-end tests show that these are the forms that cosign writes.
func TestASignatureAdmitsOnlyWhatItNames(t *testing.T) {
	sign, public := newKey(t)
	stranger, _ := newKey(t)
	_, spare := newKey(t)
	module, other := []byte("module"), []byte("other")
	manifestOf := func(binary []byte) []byte {
		return fmt.Appendf(nil, `{"layers":[{"mediaType":%q,"digest":%q}]}`, layerType, digest.FromBytes(binary))
	}
	manifest := manifestOf(module)
	simple := func(subject []byte) Signature {
		return Signature{Payload: fmt.Appendf(nil, `{"critical":{"type":%q,"image":{"docker-manifest-digest":%q}}}`, cosignType, digest.FromBytes(subject))}
	}
	statement := func(predicate string, subject []byte) Signature {
		return Signature{Envelope: true, Payload: fmt.Appendf(nil, `{"predicateType":%q,"subject":[{"digest":{"sha256":%q}}]}`, predicate, digest.FromBytes(subject).Encoded())}
	}
	for name, c := range map[string]struct {
		manifest   []byte
		signatures []Signature
		want       error
	}{
		"the file":                     {nil, sign(Signature{}, module), nil},
		"the file, in a statement":     {nil, sign(statement(cosignPredicate, module), nil), nil},
		"the manifest":                 {manifest, sign(simple(manifest), nil), nil},
		"the manifest, in a statement": {manifest, sign(statement(cosignPredicate, manifest), nil), nil},
		"a stranger's, then ours":      {nil, append(stranger(Signature{}, module), sign(Signature{}, module)...), nil},
		"none":                         {manifest, nil, ErrUnsigned},
		"a stranger's":                 {manifest, stranger(simple(manifest), nil), ErrWronglySigned},
		"another file":                 {nil, sign(Signature{}, other), ErrWronglySigned},
		"another manifest":             {manifest, sign(simple(manifestOf(other)), nil), ErrWronglySigned},
		"another module's manifest":    {manifestOf(other), sign(simple(manifestOf(other)), nil), ErrWronglySigned},
		"the absent manifest":          {nil, sign(simple(nil), nil), ErrWronglySigned},
		"an attestation":               {manifest, sign(statement("https://cosign.sigstore.dev/attestation/vuln/v1", manifest), nil), ErrWronglySigned},
		"an empty envelope":            {nil, sign(Signature{Envelope: true}, nil), ErrWronglySigned},
	} {
		stored, err := Decode(Stored{Artifact: Artifact{Binary: module, Manifest: c.manifest, Signatures: c.signatures}}.Encode())
		must(t, err)
		if err := (Keys{spare, public}).Verify(stored.Artifact); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestKeyFiles(t *testing.T) {
	_, public := newKey(t)
	one := string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public}))
	for text, want := range map[string]int{
		one: 1,
		"\ufeff" + strings.ReplaceAll(one+"# next year's\n"+one, "\n", "\r\n"): 2,
		"":             0,
		one + one[:60]: 0,
		string(pem.EncodeToMemory(&pem.Block{Type: "ENCRYPTED SIGSTORE PRIVATE KEY", Bytes: []byte("secret")})): 0,
	} {
		path := filepath.Join(t.TempDir(), "cosign.pub")
		must(t, os.WriteFile(path, []byte(text), 0o600))
		if keys, err := ReadKeys([]string{path}); len(keys) != want || want == 0 && !strings.Contains(fmt.Sprint(err), path) {
			t.Errorf("%q: got %d keys and %v", text, len(keys), err)
		}
	}
}

func FuzzStored(f *testing.F) {
	f.Add([]byte("\x00asm\n\n"), []byte(`{"layers":[]}`))
	f.Add(Stored{}.Encode(), []byte("{"))
	f.Fuzz(func(t *testing.T, binary, manifest []byte) {
		_, _ = Decode(binary)
		in := Stored{Artifact{Binary: binary, Manifest: append(manifest, '\n')}, map[string]string{"mode": "a\nb"}}
		encoded := in.Encode()
		out, err := Decode(encoded)
		if err != nil || !bytes.Equal(out.Binary, binary) || !bytes.Equal(out.Manifest, in.Manifest) || !reflect.DeepEqual(out.Options, in.Options) {
			t.Errorf("got %+v, %v", out, err)
		}
		if _, err := Decode(encoded[:len(encoded)-1]); err == nil {
			t.Error("a cut copy was read")
		}
	})
}

func FuzzSignature(f *testing.F) {
	for _, seed := range []string{"AAAA\n", `{"base64Signature":"AAAA"}`, `{"messageSignature":{"signature":"AAAA"}}`, `{"dsseEnvelope":{"payload":"e30=","signatures":[{"sig":"AAAA"}]}}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		s, _ := parseSignature(text)
		if (Keys{}).Verify(Artifact{Binary: text, Manifest: text, Signatures: []Signature{s}}) == nil {
			t.Error("it was admitted without a key")
		}
	})
}
