package encryption

import (
	"cmp"
	"context"
	"time"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/keyring"
)

// Status is the answer at StatusPath.
type Status struct {
	// Enabled is set if new Secrets are encrypted.
	Enabled bool `json:"enable"`
	// Stage is start, prepare, reencrypt_active or reencrypt_finished.
	Stage     string      `json:"stage"`
	ActiveKey string      `json:"activekey"`
	Keys      []KeyStatus `json:"keys"`
	// InTheClear and UnderOtherKeys count the Secrets that are under none of Keys.
	InTheClear     int `json:"inTheClear"`
	UnderOtherKeys int `json:"underOtherKeys"`
	// HashMatch is set if every server is up and has these keys in force. Otherwise HashError names those that do not.
	HashMatch bool   `json:"hashmatch"`
	HashError string `json:"hasherror,omitempty"`
	// Unfinished, unless empty, is the action that finishes a change.
	Unfinished Action `json:"unfinished,omitempty"`
}

// KeyStatus describes a key without its secret.
type KeyStatus struct {
	Name     string `json:"name"`
	Provider string `json:"provider"`
	Secrets  int    `json:"secrets"`
}

func (c cluster) status(ctx context.Context) (Status, error) {
	id, revision, err := c.Identity.Fetch(ctx)
	if err != nil {
		return Status{}, err
	}
	ring := id.Encryption
	counts, _, err := c.survey(ctx, ring.Active)
	if err != nil {
		return Status{}, err
	}
	s := Status{Enabled: ring.Active != "", Stage: cmp.Or(string(ring.Stage), "start"), ActiveKey: ring.Active, Keys: []KeyStatus{}, InTheClear: counts[""], Unfinished: toFinish(ring)}
	delete(counts, "")
	for _, key := range ring.Keys {
		s.Keys = append(s.Keys, KeyStatus{key.Name, key.Provider, counts[key.Name]})
		delete(counts, key.Name)
	}
	for _, count := range counts {
		s.UnderOtherKeys += count
	}
	err = c.Servers.Await(ctx, topic, revision, time.Second)
	if s.HashMatch = err == nil; err != nil {
		s.HashError = err.Error()
	}
	return s, nil
}

func toFinish(ring keyring.Ring) Action {
	switch {
	case !ring.Unfinished():
		return ""
	case disabling(ring):
		return Disable
	case len(ring.Keys) > 1 && ring.Active != "":
		return RotateKeys
	}
	return Enable
}

// report has nothing to say of a cluster that does not encrypt.
func (c cluster) report(context.Context) []health.Item {
	ring := c.Identity.Current().Encryption
	item := health.Item{Name: "encryption", Healthy: true}
	switch {
	case ring.Unfinished():
		item.Healthy, item.Detail = false, "a change of key is at stage "+string(ring.Stage)+"; if none runs, finish it with: postern secrets-encrypt "+string(toFinish(ring))
	case ring.Active != "":
		item.Detail = "under " + ring.Active
	case ring.Stage == "" && c.Config.SecretsEncryption:
		item.Healthy, item.Detail = false, "secrets-encryption is set, but not in force yet; see: postern secrets-encrypt status"
	default:
		return nil
	}
	return []health.Item{item}
}
