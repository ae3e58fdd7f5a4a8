// Package keyring holds the keys that encrypt Secrets in etcd, and the steps by which they change.
//
// A change never leaves a Secret unreadable: a key writes only once every server reads it,
// and is dropped only once no Secret is stored under it.
package keyring

import (
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"time"
)

// A Stage says how far the latest change has got. The names are k3s's.
type Stage string

// The stages, in order. A Ring that was never changed has none.
const (
	// Prepare means that the newest key is on its way to every server, and does not write yet.
	Prepare Stage = "prepare"
	// Reencrypt means that Secrets are being rewritten under the active key, or in the clear.
	Reencrypt Stage = "reencrypt_active"
	Finished  Stage = "reencrypt_finished"
)

// ErrDisabled means that there is no key to rotate.
var ErrDisabled = errors.New("encryption of Secrets is off, so there is no key to rotate; turn it on with: postern secrets-encrypt enable")

// A Key is one of the API server's.
type Key struct {
	Name string `json:"name"`
	// Provider is aescbc or secretbox.
	Provider string `json:"provider"`
	Secret   []byte `json:"secret"`
}

// NewKey returns a random key whose name tells its age.
func NewKey(provider string, now time.Time) Key {
	key := Key{Name: "key-" + now.UTC().Format("20060102T150405Z-") + strings.ToLower(rand.Text()[:4]), Provider: provider, Secret: make([]byte, 32)}
	_, _ = rand.Read(key.Secret) // it never fails
	return key
}

// A Ring is a cluster's keys. Its methods return a new Ring, and leave the old one as it was.
type Ring struct {
	// Keys all read. The newest is last.
	Keys []Key `json:"keys,omitempty"`
	// Active names the key that writes. It is empty if Secrets are written in the clear.
	Active string `json:"active,omitempty"`
	Stage  Stage  `json:"stage,omitempty"`
	// Change counts the changes that were begun, so that a command notices another's.
	Change int `json:"change,omitempty"`
}

// Encrypted returns the Ring of a cluster that encrypts from its first start.
func Encrypted(key Key) Ring { return Ring{Keys: []Key{key}, Active: key.Name, Stage: Finished} }

// Unfinished reports whether a change has steps left.
func (r Ring) Unfinished() bool { return r.Stage == Prepare || r.Stage == Reencrypt }

// Enable begins to encrypt under key, unless that is done or under way with another.
func (r Ring) Enable(key Key) Ring {
	if r.Active != "" || r.Stage == Prepare {
		return r
	}
	return r.prepare(key)
}

// Rotate begins a change to key, unless one to another new key is under way.
func (r Ring) Rotate(key Key) (Ring, error) {
	switch {
	case r.Stage == Prepare, r.Stage == Reencrypt && r.Active != "":
		return r, nil
	case r.Active == "":
		return r, ErrDisabled
	}
	return r.prepare(key), nil
}

func (r Ring) prepare(key Key) Ring {
	return Ring{Keys: slices.Concat(r.Keys, []Key{key}), Active: r.Active, Stage: Prepare, Change: r.Change + 1}
}

// Disable begins to store Secrets in the clear. Every server reads that already.
func (r Ring) Disable() Ring {
	if r.Active == "" && r.Stage != Prepare && r.Stage != "" {
		return r
	}
	return Ring{Keys: r.Keys, Stage: Reencrypt, Change: r.Change + 1}
}

// Activate lets the prepared key write. Every server must have loaded it.
func (r Ring) Activate() Ring {
	if r.Stage == Prepare {
		r.Active, r.Stage = r.Keys[len(r.Keys)-1].Name, Reencrypt
	}
	return r
}

// Finish drops all keys but the active one. No Secret may be stored under them.
func (r Ring) Finish() Ring {
	if r.Stage != Reencrypt {
		return r
	}
	finished := Ring{Active: r.Active, Stage: Finished, Change: r.Change}
	if key, ok := r.Key(r.Active); ok {
		finished.Keys = []Key{key}
	}
	return finished
}

// Key finds a key by its name.
func (r Ring) Key(name string) (Key, bool) {
	for _, key := range r.Keys {
		if key.Name == name {
			return key, true
		}
	}
	return Key{}, false
}

// Covers reports whether an API server that has loaded r writes as other asks, and reads all that other does.
func (r Ring) Covers(other Ring) bool {
	return r.Active == other.Active && !slices.ContainsFunc(other.Keys, func(key Key) bool {
		_, held := r.Key(key.Name)
		return !held
	})
}
