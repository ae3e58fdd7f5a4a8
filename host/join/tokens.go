//go:build !tunnelonly

package join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/join/internal/proof"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// Limits on expiring tokens.
const (
	MaxTokens      = 1000
	MaxDescription = 256
	// keepExpired is how long an expired token is still told apart from a wrong one.
	keepExpired = 7 * 24 * time.Hour
	maxUses     = 10000
	idLength    = 8
)

// TokenInfo describes an expiring agent token, without its secret.
type TokenInfo struct {
	ID          string    `json:"id"`
	Description string    `json:"description,omitempty"`
	Created     time.Time `json:"created"`
	// Expires is zero for a token that lasts until it is deleted.
	Expires time.Time `json:"expires,omitzero"`
	// Uses is how many machines it joins, or zero for any number. Used counts them only if there is a limit.
	Uses int `json:"uses,omitempty"`
	Used int `json:"used,omitempty"`
	// NodeName, unless empty, is the only name under which it joins.
	NodeName string `json:"nodeName,omitempty"`
}

// Expired reports whether the token's time has run out at now.
func (t TokenInfo) Expired(now time.Time) bool { return !t.Expires.IsZero() && now.After(t.Expires) }

// Usable reports whether the token would join one more machine at now.
func (t TokenInfo) Usable(now time.Time) bool {
	return !t.Expired(now) && (t.Uses == 0 || t.Used < t.Uses)
}

type storedToken struct {
	TokenInfo
	Hash string `json:"hash"`
	// LimitedHash takes the place of Hash in a token with limits, so that a server that would ignore them refuses it.
	LimitedHash string `json:"limitedHash,omitempty"`
	// UsedBy identifies the machines that it has joined.
	UsedBy []string `json:"usedBy,omitempty"`
}

func (t storedToken) hash() string { return cmp.Or(t.LimitedHash, t.Hash) }

// TokenOrder asks for a token.
type TokenOrder struct {
	// TTL of zero means that it never expires.
	TTL         time.Duration `json:"ttl"`
	Description string        `json:"description,omitempty"`
	// Uses and NodeName are as in TokenInfo.
	Uses     int    `json:"uses,omitempty"`
	NodeName string `json:"nodeName,omitempty"`
}

// Limited reports whether the token needs servers that count uses and check names.
func (o TokenOrder) Limited() bool { return o.Uses != 0 || o.NodeName != "" }

// NewToken is a token in the one moment that its secret is known.
type NewToken struct {
	TokenInfo
	Token string `json:"token"`
}

// Tokens holds the agent tokens that operators create and delete.
type Tokens struct {
	stored *mirror.Map[storedToken]
	ca     *pki.CA
}

// NewTokens returns Tokens on the datastore's client.
func NewTokens(client *clientv3.Client, authorities *pki.Authorities, log *slog.Logger) *Tokens {
	return &Tokens{mirror.New[storedToken](client, "/postern/tokens/", log), authorities.Server}
}

// Create stores a token's hash, and returns its full form.
func (t *Tokens) Create(ctx context.Context, order TokenOrder) (NewToken, error) {
	if order.TTL < 0 {
		return NewToken{}, fmt.Errorf("the time to live is %s; give a positive one, or 0 for a token that never expires", order.TTL)
	}
	if len(order.Description) > MaxDescription {
		return NewToken{}, fmt.Errorf("the description has %d bytes, and the limit is %d", len(order.Description), MaxDescription)
	}
	if order.Uses < 0 || order.Uses > maxUses {
		return NewToken{}, fmt.Errorf("--uses is %d; give 1 to %d, or 0 for any number", order.Uses, maxUses)
	}
	if err := nodeinfo.ValidateName(order.NodeName); err != nil && order.NodeName != "" {
		return NewToken{}, err
	}
	now := time.Now().UTC()
	if err := t.makeRoom(ctx, now); err != nil {
		return NewToken{}, err
	}
	info := TokenInfo{ID: token.NewPassword()[:idLength], Description: order.Description, Created: now, Uses: order.Uses, NodeName: order.NodeName}
	if order.TTL > 0 {
		info.Expires = now.Add(order.TTL)
	}
	password := info.ID + "." + token.NewPassword()
	stored := storedToken{TokenInfo: info, Hash: proof.Hash(password)}
	if order.Limited() {
		stored.LimitedHash, stored.Hash = stored.Hash, proof.Hash(token.NewPassword())
	}
	if err := t.stored.Swap(ctx, info.ID, 0, stored); err != nil {
		return NewToken{}, fmt.Errorf("store the token: %w", err)
	}
	return NewToken{info, token.Full(t.ca.Current().PEM, token.AgentUser, password).Text()}, nil
}

func (t *Tokens) makeRoom(ctx context.Context, now time.Time) error {
	all, _, err := t.stored.FetchAll(ctx)
	if err != nil {
		return fmt.Errorf("read the tokens: %w", err)
	}
	for id, entry := range all {
		stale := entry.Value.Expired(now.Add(-keepExpired)) || (len(all) >= MaxTokens && !entry.Value.Usable(now))
		if stale && t.stored.Delete(ctx, id, entry.Revision) == nil {
			delete(all, id)
		}
	}
	if len(all) >= MaxTokens {
		return fmt.Errorf("there are %d tokens, which is the limit; remove some with: postern token delete", len(all))
	}
	return nil
}

// List returns the tokens, oldest first.
func (t *Tokens) List(ctx context.Context) ([]TokenInfo, error) {
	all, _, err := t.stored.FetchAll(ctx)
	if err != nil {
		return nil, fmt.Errorf("read the tokens: %w", err)
	}
	infos := []TokenInfo{}
	for _, entry := range all {
		infos = append(infos, entry.Value.TokenInfo)
	}
	slices.SortFunc(infos, func(a, b TokenInfo) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID)) })
	return infos, nil
}

// Delete removes a token, given by its ID or in full. Nodes that joined with it stay.
func (t *Tokens) Delete(ctx context.Context, idOrToken string) (TokenInfo, error) {
	parsed, err := token.Parse(idOrToken)
	if err != nil {
		return TokenInfo{}, err
	}
	id, _, _ := strings.Cut(parsed.Password, ".")
	entry, err := t.stored.Fetch(ctx, id)
	if err != nil {
		return TokenInfo{}, fmt.Errorf("read the token: %w", err)
	}
	if !entry.Exists() {
		// What was given may be a secret, so it is not repeated.
		return TokenInfo{}, errors.New("there is no such token; postern token ls shows the IDs")
	}
	return entry.Value.TokenInfo, t.stored.Delete(ctx, id, entry.Revision)
}
