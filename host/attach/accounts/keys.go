package accounts

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/internal/retry"
)

const (
	keysPath     = "/openid/v1/jwks"
	refreshEvery = 5 * time.Minute
	refreshPause = 5 * time.Second
)

// keyring is a copy of the cluster's public signing keys.
type keyring struct {
	file  string
	fetch func(context.Context) ([]byte, error)
	stale chan struct{} // holds at most one request to fetch now

	mu    sync.RWMutex // guards the rest
	text  []byte
	keys  []jose.JSONWebKey
	fault error // of the last fetch
}

func newKeyring(file string, fetch func(context.Context) ([]byte, error)) *keyring {
	k := &keyring{file: file, fetch: fetch, stale: make(chan struct{}, 1), fault: errors.New("they have not been fetched yet")}
	// A file that is missing or damaged is replaced at the first fetch.
	if text, err := os.ReadFile(file); err == nil {
		if k.keys, err = parseKeys(text); err == nil {
			k.text = text
		}
	}
	return k
}

func parseKeys(text []byte) ([]jose.JSONWebKey, error) {
	var set jose.JSONWebKeySet
	if err := json.Unmarshal(text, &set); err != nil || len(set.Keys) == 0 {
		return nil, fmt.Errorf("%s holds no keys that can be read", keysPath)
	}
	return set.Keys, nil
}

func (k *keyring) signed(token *jwt.JSONWebToken) bool {
	keys, _ := k.state()
	return slices.ContainsFunc(keys, func(key jose.JSONWebKey) bool {
		return key.KeyID == token.Headers[0].KeyID && token.Claims(key.Key) == nil
	})
}

func (k *keyring) state() ([]jose.JSONWebKey, error) {
	k.mu.RLock()
	defer k.mu.RUnlock()
	return k.keys, k.fault
}

// doubt has the keys fetched again soon.
func (k *keyring) doubt() { background.Wake(k.stale) }

func (k *keyring) run(ctx context.Context) {
	for retry.Do(ctx, retry.Policy{Pause: refreshPause}, func() error { return k.refresh(ctx) }) == nil && background.Pause(ctx, refreshPause) {
		select {
		case <-ctx.Done():
		case <-k.stale:
		case <-time.After(refreshEvery):
		}
	}
}

func (k *keyring) refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	var keys []jose.JSONWebKey
	text, err := k.fetch(ctx)
	if err == nil {
		keys, err = parseKeys(text)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if err == nil && !bytes.Equal(text, k.text) {
		k.keys = keys
		if err = atomicfile.Write(k.file, text, 0o600); err == nil {
			k.text = text
		}
	}
	k.fault = err
	return err
}
