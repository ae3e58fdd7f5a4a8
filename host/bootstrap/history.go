package bootstrap

import (
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"time"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// maxFormerTokens bounds the seal of a cluster that rotates on a schedule.
const maxFormerTokens = 200

// history is what changes to a running cluster leave in its Identity. It is zero until the first.
type history struct {
	// Serial counts the changes.
	Serial int64 `json:"serial,omitempty"`
	// ServerTokenSince and AgentTokenSince are the serials of the changes that set the present tokens.
	ServerTokenSince int64 `json:"serverTokenSince,omitempty"`
	AgentTokenSince  int64 `json:"agentTokenSince,omitempty"`
	// FormerPins are the hashes that full tokens had before the server CA changed, oldest first.
	FormerPins []string `json:"formerPins,omitempty"`
	// FormerTokens keep a configuration file that still names one from undoing a rotation.
	FormerTokens []formerToken `json:"formerTokens,omitempty"`
	// Handover names the rotation of the server token for which each server is to make a key.
	Handover string `json:"handover,omitempty"`
}

// formerToken holds a fast hash, so it is only ever stored sealed, or beside the token itself.
type formerToken struct {
	Hash     string    `json:"hash"`
	Replaced time.Time `json:"replaced"`
}

func hashToken(password string) string {
	sum := sha256.Sum256([]byte(password))
	return hex.EncodeToString(sum[:])
}

// replaced returns when a rotation replaced password, if one has.
func (h history) replaced(password string) (time.Time, bool) {
	hash := hashToken(password)
	for _, former := range h.FormerTokens {
		if former.Hash == hash {
			return former.Replaced, true
		}
	}
	return time.Time{}, false
}

func (h *history) retire(password string, now time.Time) {
	h.FormerTokens = append(h.FormerTokens, formerToken{hashToken(password), now.UTC().Truncate(time.Second)})
	h.FormerTokens = h.FormerTokens[max(0, len(h.FormerTokens)-maxFormerTokens):]
}

// succeed records that id takes the place of was.
func (id *Identity) succeed(was *Identity) {
	h := &id.history
	h.Serial++
	if id.Secrets.Server != was.Secrets.Server {
		h.ServerTokenSince = h.Serial
	}
	if id.Secrets.Agent != was.Secrets.Agent {
		h.AgentTokenSince = h.Serial
	}
	if id.pin() != was.pin() && !slices.Contains(h.FormerPins, was.pin()) {
		h.FormerPins = append(h.FormerPins, was.pin())
	}
}

func (id *Identity) pin() string { return token.HashCA(id.Bundle[pki.ServerCAFile]) }

// origin is the pin that the cluster began with.
func (id *Identity) origin() string {
	if len(id.history.FormerPins) > 0 {
		return id.history.FormerPins[0]
	}
	return id.pin()
}

// sameCluster reports whether the keys are equal, or differ only because one side has seen changes that the other has not.
func (id *Identity) sameCluster(other *Identity) bool {
	return id.Bundle.Equal(other.Bundle) || id.origin() == other.origin() && id.history.Serial != other.history.Serial
}

func (id *Identity) clone() *Identity {
	c := *id
	c.Bundle = maps.Clone(id.Bundle)
	for name, content := range c.Bundle {
		c.Bundle[name] = slices.Clone(content)
	}
	c.Encryption.Keys = slices.Clone(id.Encryption.Keys)
	c.history.FormerPins = slices.Clone(id.history.FormerPins)
	c.history.FormerTokens = slices.Clone(id.history.FormerTokens)
	return &c
}
