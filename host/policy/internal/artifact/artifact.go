// Package artifact moves a module together with its signatures: to and from a
// registry, and into the form that is stored. It also checks those signatures.
package artifact

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// maxDecoded is well above the largest module with the largest settings.
const maxDecoded = 48 << 20

// Artifact is a module and all that is needed to check who signed it. Its JSON form is stored.
type Artifact struct {
	Binary []byte `json:"binary,omitempty"`
	// From is the file's name, or the reference with the digest that was fetched.
	From string `json:"from,omitempty"`
	// Manifest is the registry's, which names Binary and is what cosign sign signs.
	Manifest   []byte      `json:"manifest,omitempty"`
	Signatures []Signature `json:"signatures,omitempty"`
	// SignatureError says why some signatures could not be read. It matters only to a server with keys.
	SignatureError string `json:"signatureError,omitempty"`
}

// Stored is an artifact as the datastore and a server's disk hold it.
type Stored struct {
	Artifact

	// Options are those under policies in a config file, as text.
	Options map[string]string `json:"options,omitempty"`
}

// Encode returns the gzip of one line of JSON followed by the module.
func (s Stored) Encode() []byte {
	var out bytes.Buffer
	zipped := gzip.NewWriter(&out)
	binary := s.Binary
	s.Binary = nil
	// Neither these types nor a buffer can fail.
	_ = json.NewEncoder(zipped).Encode(s)
	_, _ = zipped.Write(binary)
	_ = zipped.Close()
	return out.Bytes()
}

// Decode reads what [Stored.Encode] wrote.
func Decode(encoded []byte) (s Stored, err error) {
	var plain []byte
	zipped, err := gzip.NewReader(bytes.NewReader(encoded))
	if err == nil {
		plain, err = io.ReadAll(io.LimitReader(zipped, maxDecoded))
	}
	if len(plain) == maxDecoded {
		err = errors.New("it is too large")
	}
	header, binary, _ := bytes.Cut(plain, []byte("\n"))
	if err == nil {
		err = json.Unmarshal(header, &s)
	}
	if err != nil {
		return Stored{}, fmt.Errorf("its stored copy is damaged: %w", err)
	}
	s.Binary = binary
	return s, nil
}
