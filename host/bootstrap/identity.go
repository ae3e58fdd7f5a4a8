// Package bootstrap gives a server its cluster's identity: the CA keys and the
// tokens. They come from disk, from another server or from the datastore, and
// are made anew only when there is no cluster yet.
package bootstrap

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/internal/keyring"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// ErrNoToken means that neither the configuration nor the data directory holds a server token.
var ErrNoToken = errors.New("no token is set")

// ErrOtherCluster means that a token pins a CA that is not the Identity's.
var ErrOtherCluster = errors.New("the token's CA hash belongs to another cluster")

// Identity is what all servers of one cluster share.
type Identity struct {
	Bundle  pki.Bundle
	Secrets token.Secrets
	// Offer is the answer of the server that this one is about to join; otherwise nil.
	Offer *Offer
	// Encryption holds the keys for Secrets.
	Encryption keyring.Ring

	history history
	// handover holds the server token, encrypted to each server that ran when it was set.
	handover [][]byte
	// sealed, unless nil, is what this Identity was opened from. Opening is slow on purpose.
	sealed []byte
}

// ServerToken returns the configured token, or else the one in the data directory.
func ServerToken(cfg *config.Config, dir datadir.Dir) (token.Token, error) {
	// A command's configuration names token-file without having read it.
	unread := cfg.Role == config.RoleClient && cfg.TokenFile != "" && !cfg.FromFlag("token")
	if cfg.Token != "" && !unread {
		return token.Parse(cfg.Token)
	}
	return readToken(cmp.Or(cfg.TokenFile, dir.TokenFile()))
}

func readToken(path string) (token.Token, error) {
	text, err := config.ReadTokenFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return token.Token{}, fmt.Errorf("%w, and %s is missing; set token or token-file to the cluster's server token", ErrNoToken, path)
	}
	if err != nil {
		return token.Token{}, err
	}
	t, err := token.Parse(text)
	if err != nil {
		return t, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

// Read returns the Identity that Write left in dir.
func Read(dir datadir.Dir) (*Identity, error) {
	bundle, err := pki.ReadBundle(dir.TLS())
	if err != nil {
		return nil, err
	}
	server, err := readToken(dir.TokenFile())
	if err != nil {
		return nil, err
	}
	agent, err := readToken(dir.AgentTokenFile())
	if err != nil {
		return nil, err
	}
	added, err := readAdditions(dir)
	if err != nil {
		return nil, err
	}
	return contents{bundle, agent.Password, added}.identity(server.Password), nil
}

// Write stores the Identity in dir. Keys of another cluster, or damaged ones,
// are first moved to server/tls-old-STAMP with their token. After a crash,
// calling it again finishes the job.
func (id *Identity) Write(dir datadir.Dir, stamp int64) error {
	// A restore overrules a change that was cut short.
	if err := removeFile(journalFile(dir)); err != nil {
		return err
	}
	present, err := pki.ReadBundle(dir.TLS())
	same := err == nil && present.Equal(id.Bundle)
	if !same {
		if err := id.setAside(dir, stamp, !errors.Is(err, fs.ErrNotExist)); err != nil {
			return fmt.Errorf("keep the former CA keys: %w", err)
		}
	}
	return id.writeFiles(dir, same)
}

// setAside keeps what former data would need to be opened again.
func (id *Identity) setAside(dir datadir.Dir, stamp int64, haveKeys bool) error {
	old := fmt.Sprintf("%s-old-%d", dir.TLS(), stamp)
	if haveKeys {
		if err := errors.Join(os.Rename(dir.TLS(), old), atomicfile.SyncDir(dir.Server())); err != nil {
			return err
		}
	}
	if former, err := readToken(dir.TokenFile()); err == nil && former.Password != id.Secrets.Server {
		return atomicfile.Write(filepath.Join(old, "token"), []byte(former.Text()+"\n"), 0o600)
	}
	return nil
}

// writeToken leaves a file that is already right alone, so that a full disk does not stop a start.
func (id *Identity) writeToken(path, user, password string) error {
	want := token.Full(id.Bundle[pki.ServerCAFile], user, password)
	if have, err := readToken(path); err == nil && have == want {
		return nil
	}
	return atomicfile.Write(path, []byte(want.Text()+"\n"), 0o600)
}

func (id *Identity) checkPin(t token.Token) error {
	if t.CAHash != "" && t.CAHash != id.pin() && !slices.Contains(id.history.FormerPins, t.CAHash) {
		return fmt.Errorf("%w; use the token from server/token on one of this cluster's servers", ErrOtherCluster)
	}
	return nil
}
