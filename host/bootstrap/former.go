package bootstrap

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/token"
)

// maxTokensTried bounds a search, since each try is slow on purpose.
const maxTokensTried = 20

// PresentToken returns the server token in dir if a rotation there has replaced configured, and otherwise configured.
func PresentToken(dir datadir.Dir, configured token.Token) token.Token {
	added, _ := readAdditions(dir) // a start reports a damaged file
	if _, former := added.History.replaced(configured.Password); former {
		if present, err := readToken(dir.TokenFile()); err == nil {
			return present
		}
	}
	return configured
}

// TokenFor returns the token with which to reset or restore the server in dir from sealed: configured
// if that fits, or else the one that has replaced it, even if this server has yet to hear of that.
func TokenFor(dir datadir.Dir, sealed []byte, configured token.Token) token.Token {
	present := PresentToken(dir, configured)
	if next, _ := takeOver(sealed, dir); next != "" {
		present = token.Token{CAHash: present.CAHash, Password: next}
	}
	if present != configured {
		if _, err := Unseal(sealed, configured); errors.Is(err, ErrWrongToken) {
			return present
		}
	}
	return configured
}

// FindToken returns the file in dir that holds the token for sealed, or "".
func FindToken(dir datadir.Dir, sealed []byte) string {
	entries, _ := os.ReadDir(FormerTokensDir(dir)) // there may be none
	files := []string{dir.TokenFile()}
	for _, entry := range slices.Backward(entries) {
		files = append(files, filepath.Join(FormerTokensDir(dir), entry.Name()))
	}
	for _, file := range files[:min(len(files), maxTokensTried)] {
		if secret, err := readToken(file); err == nil {
			if _, err := Unseal(sealed, token.Token{Password: secret.Password}); err == nil {
				return file
			}
		}
	}
	return ""
}

// tokenToStartWith keeps a configuration that is behind a rotation, or ahead of this server, from failing the start.
func tokenToStartWith(dir datadir.Dir, configured token.Token, log *slog.Logger) token.Token {
	if present := PresentToken(dir, configured); present != configured {
		log.Warn("The configured token was rotated, and is ignored; remove it, or give the new one", "new", dir.TokenFile())
		return present
	}
	if _, err := os.Stat(handoverFile(dir)); err == nil {
		if own, err := readToken(dir.TokenFile()); err == nil && own.Password != configured.Password {
			log.Warn("This server stopped during a rotation of the token, so it takes the token from the datastore and not from its configuration")
			return own
		}
	}
	return configured
}

// afterMissedRotation returns the stored Identity if secret has replaced the token in dir, or else nil.
// With an external etcd, nothing keeps a rotation from beginning while a server is down.
func afterMissedRotation(ctx context.Context, dir datadir.Dir, vault Vault, secret token.Token) *Identity {
	own, err := Read(dir)
	if err != nil {
		return nil
	}
	sealed, _ := vault.Sealed(ctx) // without it, the token cannot be shown to be right
	stored, err := Unseal(sealed, secret)
	if err != nil || !stored.sameCluster(own) {
		return nil
	}
	return stored
}
