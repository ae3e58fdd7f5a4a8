package bootstrap

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	"golang.org/x/crypto/argon2"

	"github.com/postern-project/postern/host/internal/keyring"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// Key is where the datastore holds the sealed Identity.
const Key = "/postern/bootstrap"

const (
	// sealFormat is the newest that this release reads.
	sealFormat = 2
	// The cost of a new seal. Each seal records its own, so these may grow.
	sealPasses    = 4
	sealMemoryKiB = 32 << 10
	// A seal may come from a file, so the cost that it asks for is bounded.
	maxPasses    = 16
	maxMemoryKiB = 256 << 10
)

// ErrWrongToken means that a sealed Identity does not open with the given token.
var ErrWrongToken = errors.New("the token does not decrypt the cluster's CA keys")

// envelope is the stored form of an Identity. Format 1 is Argon2id on one lane, then AES-256-GCM.
// Format 2 is the same, with contents that a reader of format 1 would lose data by ignoring.
type envelope struct {
	Format     int    `json:"format"`
	Passes     uint32 `json:"passes"`
	MemoryKiB  uint32 `json:"memoryKiB"`
	Salt       []byte `json:"salt"`
	Ciphertext []byte `json:"ciphertext"`
	// Handover is outside the ciphertext, since it is how servers learn the token that opens it.
	Handover [][]byte `json:"handover,omitempty"`
}

type contents struct {
	Files      pki.Bundle `json:"files"`
	AgentToken string     `json:"agentToken"`
	additions
}

// additions are the contents that the first release does not know.
type additions struct {
	History    history      `json:"history,omitzero"`
	Encryption keyring.Ring `json:"encryption,omitzero"`
}

func (id *Identity) contents() contents {
	return contents{id.Bundle, id.Secrets.Agent, additions{id.history, id.Encryption}}
}

func (c contents) identity(serverToken string) *Identity {
	return &Identity{Bundle: c.Files, Secrets: token.Secrets{Server: serverToken, Agent: c.AgentToken}, history: c.History, Encryption: c.Encryption}
}

func (id *Identity) equal(other *Identity) bool {
	return id.Secrets == other.Secrets && reflect.DeepEqual(id.contents(), other.contents())
}

// format is the oldest that can hold id, so that a cluster can go back to an older release whenever that is safe.
func (id *Identity) format() int {
	if len(id.Encryption.Keys) > 0 || id.Bundle.Step().Stage() != pki.Settled {
		return 2
	}
	return 1
}

func (e envelope) cipher(password string) (cipher.AEAD, error) {
	block, err := aes.NewCipher(argon2.IDKey([]byte(password), e.Salt, e.Passes, e.MemoryKiB, 1, 32))
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// Seal encrypts the CA keys, the keys for Secrets and the agent token under the server token.
func (id *Identity) Seal() ([]byte, error) {
	plain, err := json.Marshal(id.contents())
	if err != nil {
		return nil, err
	}
	e := envelope{Format: id.format(), Handover: id.handover, Passes: sealPasses, MemoryKiB: sealMemoryKiB, Salt: []byte(rand.Text())}
	aead, err := e.cipher(id.Secrets.Server)
	if err != nil {
		return nil, err
	}
	e.Ciphertext = aead.Seal(nil, nil, plain, nil)
	return json.Marshal(e)
}

// Unseal reverses Seal. If the token pins a CA, it must be the one inside.
func Unseal(sealed []byte, with token.Token) (*Identity, error) {
	e, err := parseEnvelope(sealed)
	if err != nil {
		return nil, err
	}
	aead, err := e.cipher(with.Password)
	if err != nil {
		return nil, err
	}
	plain, err := aead.Open(nil, nil, e.Ciphertext, nil)
	if err != nil {
		return nil, ErrWrongToken
	}
	var c contents
	if err := json.Unmarshal(plain, &c); err != nil {
		return nil, fmt.Errorf("the stored CA keys are damaged: %w", err)
	}
	if err := c.Files.Validate(); err != nil {
		return nil, fmt.Errorf("the stored CA keys are damaged: %w", err)
	}
	id := c.identity(with.Password)
	id.handover, id.sealed = e.Handover, sealed
	return id, id.checkPin(with)
}

func parseEnvelope(sealed []byte) (envelope, error) {
	var e envelope
	if err := json.Unmarshal(sealed, &e); err != nil {
		return e, fmt.Errorf("the stored CA keys are damaged: %w", err)
	}
	if e.Format > sealFormat {
		return e, fmt.Errorf("the stored CA keys have format %d, newer than this release reads (%d); run the newer postern that wrote them", e.Format, sealFormat)
	}
	if e.Format < 1 || e.Passes < 1 || e.Passes > maxPasses || e.MemoryKiB > maxMemoryKiB {
		return e, errors.New("the stored CA keys are damaged: their header is out of range")
	}
	return e, nil
}
