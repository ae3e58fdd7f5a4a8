package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"time"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/keyring"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// Module provides *Identity, *pki.Authorities and token.Secrets. It needs a Vault.
// Where Load would wait on the network, app.Run calls it beforehand and replaces the *Identity.
var Module = fx.Module("bootstrap", fx.Provide(
	Load,
	func(id *Identity) token.Secrets { return id.Secrets },
	func(_ *Identity, dir datadir.Dir) (*pki.Authorities, error) { return pki.Open(dir.TLS()) },
))

// A Vault is the datastore as far as it can be read before a server has keys.
type Vault interface {
	// Joining reports whether this server has yet to become a member of the cluster at cfg.Server.
	Joining() bool
	// Sealed returns the value of Key, or nil if there is no cluster yet.
	Sealed(ctx context.Context) ([]byte, error)
	// Propose offers the value for a new cluster, and returns the one that
	// stands. They differ if another server was quicker.
	Propose(ctx context.Context, sealed []byte) ([]byte, error)
}

// Load finds this server's Identity and makes sure that it is on disk.
func Load(ctx context.Context, cfg *config.Config, dir datadir.Dir, vault Vault, log *slog.Logger) (*Identity, error) {
	if err := finishReplacing(dir); err != nil {
		return nil, fmt.Errorf("finish a change of keys or tokens: %w", err)
	}
	id, err := find(ctx, cfg, dir, vault, log)
	if err != nil {
		return nil, err
	}
	if cfg.AgentToken != "" {
		agent, err := token.Parse(cfg.AgentToken)
		if err != nil {
			return nil, fmt.Errorf("agent-token: %w", err)
		}
		switch when, former := id.history.replaced(agent.Password); {
		case former:
			log.Warn("The configured agent-token was rotated, and is ignored; remove it, or give the new one", "rotated", when, "new", dir.AgentTokenFile())
		case token.Equal(agent.Password, id.Secrets.Agent):
		case id.Offer != nil:
			return nil, fmt.Errorf("agent-token differs from that of the cluster at %s; give the same, or leave it unset to take the cluster's", cfg.Server)
		default:
			id.Secrets.Agent, id.sealed = agent.Password, nil
		}
	}
	return id, id.Write(dir, time.Now().Unix())
}

func find(ctx context.Context, cfg *config.Config, dir datadir.Dir, vault Vault, log *slog.Logger) (*Identity, error) {
	secret, tokenErr := ServerToken(cfg, dir)
	if tokenErr != nil && (vault.Joining() || !errors.Is(tokenErr, ErrNoToken)) {
		return nil, tokenErr
	}
	configured := secret
	if tokenErr == nil {
		secret = tokenToStartWith(dir, configured, log)
	}
	if vault.Joining() {
		id, err := fetch(ctx, cfg, secret, log)
		if join.Final(err) && secret != configured {
			log.Warn("The cluster refuses the token in the data directory, as it does after a restore from before the rotation; trying the configured one")
			return fetch(ctx, cfg, configured, log)
		}
		return id, err
	}
	bundle, err := pki.ReadBundle(dir.TLS())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	onDisk := err == nil
	if onDisk && tokenErr != nil {
		return nil, tokenErr
	}
	if onDisk {
		id, err := fromDisk(dir, bundle, secret)
		if errors.Is(err, errTokenDiffers) {
			if id := afterMissedRotation(ctx, dir, vault, secret); id != nil {
				return id, id.replaceOnDisk(dir)
			}
		}
		if !errors.Is(err, ErrNoToken) {
			return id, err
		}
	}
	// The keys or a token file are missing, and the datastore has the last word on both.
	sealed, err := vault.Sealed(ctx)
	switch {
	case err != nil:
		return nil, err
	case sealed != nil && tokenErr != nil:
		return nil, fmt.Errorf("the datastore already holds a cluster, but %w", tokenErr)
	case sealed == nil:
		if sealed, secret, err = found(ctx, cfg, vault, bundle, secret); err != nil {
			return nil, err
		}
	}
	id, err := unsealAt(dir, sealed, secret)
	if errors.Is(err, ErrWrongToken) {
		return nil, fmt.Errorf("%w; set token to the one that the cluster was started with", err)
	}
	return id, err
}

var errTokenDiffers = errors.New("token differs")

func fromDisk(dir datadir.Dir, bundle pki.Bundle, secret token.Token) (*Identity, error) {
	server, err := readToken(dir.TokenFile())
	if err != nil {
		return nil, err
	}
	if !token.Equal(server.Password, secret.Password) {
		return nil, fmt.Errorf("%w from the one in %s, which encrypts this cluster's CA keys; give that one, or leave token unset; to change it, run: postern token rotate", errTokenDiffers, dir.TokenFile())
	}
	agent, err := readToken(dir.AgentTokenFile())
	if err != nil {
		return nil, err
	}
	added, err := readAdditions(dir)
	if err != nil {
		return nil, err
	}
	id := contents{bundle, agent.Password, added}.identity(server.Password)
	return id, id.checkPin(secret)
}

// found makes the Identity of a new cluster, around bundle if the operator supplied one.
func found(ctx context.Context, cfg *config.Config, vault Vault, bundle pki.Bundle, secret token.Token) ([]byte, token.Token, error) {
	var err error
	if bundle == nil && secret.CAHash != "" && cfg.Token != "" {
		return nil, secret, errors.New("the token pins the CA of an existing cluster, and this server has none of its data; " +
			"set server to join it, restore one of its snapshots, or give only the token's password to start a new cluster")
	}
	if bundle == nil {
		if bundle, err = pki.NewBundle(); err != nil {
			return nil, secret, err
		}
		secret.CAHash = ""
	}
	if secret.Password == "" {
		if len(cfg.DatastoreEndpoint) > 0 {
			// A made-up token could be lost between the write to the datastore and the one to disk.
			return nil, secret, errors.New("datastore-endpoint needs a token, since the CA keys are stored there under it; set token or token-file, the same on every server")
		}
		secret.Password = token.NewPassword()
	}
	id := &Identity{Bundle: bundle, Secrets: token.Secrets{Server: secret.Password, Agent: token.NewPassword()}}
	if cfg.SecretsEncryption {
		id.Encryption = keyring.Encrypted(keyring.NewKey(cfg.SecretsEncryptionProvider, time.Now()))
	}
	sealed, err := id.Seal()
	if err == nil {
		sealed, err = vault.Propose(ctx, sealed)
	}
	return sealed, secret, err
}
