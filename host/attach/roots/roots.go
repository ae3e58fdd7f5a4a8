// Package roots gives attached servers a common identity with no store to share:
// their authorities and their agent token all follow from the server token.
package roots

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"go.uber.org/fx"
	"golang.org/x/crypto/argon2"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// StrongPassword is the length from which a random password is beyond guessing.
const StrongPassword = token.StrongPassword

// Module provides the *Roots, and the supervisor's *Serving certificate and Options.
var Module = fx.Module("roots", fx.Provide(Load, NewServing, supervisorOptions, servingCheck))

// Roots are the same on all servers that have the same tokens.
type Roots struct {
	// Tunnel signs what servers show agents.
	Tunnel *pki.CA
	// Egress signs both ends of egress-listen.
	Egress  *pki.CA
	Secrets token.Secrets
}

// Derive computes the Roots of a server token's password. Every constant in it is for ever: agents pin the result.
func Derive(password string) (*Roots, error) {
	// Anyone can see the CA and try guesses against it, so each guess is made costly.
	master := argon2.IDKey([]byte(password), []byte("postern attached roots 1"), 4, 32<<10, 1, sha256.Size)
	seed := func(purpose string) [sha256.Size]byte {
		mac := hmac.New(sha256.New, master)
		mac.Write([]byte(purpose))
		return [sha256.Size]byte(mac.Sum(nil))
	}
	agent := seed("agent-token")
	tunnel, tunnelErr := pki.DeriveCA("tunnel-ca", seed("tunnel-ca"))
	egress, egressErr := pki.DeriveCA("egress-ca", seed("egress-ca"))
	return &Roots{tunnel, egress, token.Secrets{Server: password, Agent: hex.EncodeToString(agent[:16])}}, errors.Join(tunnelErr, egressErr)
}

// Load derives the Roots from the configured token, else the stored one, else a
// new one. It writes both tokens and the CA certificates, but no CA key.
func Load(cfg *config.Config, dir datadir.Dir, log *slog.Logger) (*Roots, error) {
	// Its token is all that opens that cluster's snapshots.
	if _, err := os.Stat(filepath.Join(dir.TLS(), pki.ServerCAFile)); err == nil {
		return nil, fmt.Errorf("data directory %s belongs to a managed server, whose tokens an attached one would overwrite; set another data-dir, or remove kubeconfig", dir)
	}
	password, err := serverPassword(cfg, dir)
	if err != nil {
		return nil, err
	}
	if len(password) < StrongPassword {
		log.Warn("The token is short, and whoever reaches this server can try guesses at it offline; use 20 random characters or more")
	}
	r, err := Derive(password)
	if err != nil {
		return nil, err
	}
	chosen, _ := token.Parse(cfg.AgentToken) // checked by config, or empty
	r.Secrets.Agent = cmp.Or(chosen.Password, r.Secrets.Agent)
	return r, r.write(dir)
}

func serverPassword(cfg *config.Config, dir datadir.Dir) (_ string, err error) {
	text := cfg.Token
	if text == "" {
		if text, err = config.ReadTokenFile(dir.TokenFile()); errors.Is(err, fs.ErrNotExist) {
			return token.NewPassword(), nil
		} else if err != nil {
			return "", err
		}
	}
	t, err := token.Parse(text)
	if err != nil {
		return "", fmt.Errorf("%s: %w", dir.TokenFile(), err)
	}
	if t.User == token.AgentUser {
		return "", errors.New("the token is an agent token, which cannot start a server; use the one in server/token on another server")
	}
	return t.Password, nil
}

func (r *Roots) write(dir datadir.Dir) error {
	full := func(user, password string) []byte {
		return []byte(token.Full(r.Tunnel.PEM, user, password).Text() + "\n")
	}
	errs := []error{
		atomicfile.Write(dir.TokenFile(), full(token.ServerUser, r.Secrets.Server), 0o600),
		atomicfile.Write(dir.AgentTokenFile(), full(token.AgentUser, r.Secrets.Agent), 0o600),
	}
	for _, ca := range []*pki.CA{r.Tunnel, r.Egress} {
		ca.CertFile = filepath.Join(dir.TLS(), ca.Name+".crt")
		errs = append(errs, atomicfile.Write(ca.CertFile, ca.PEM, 0o644))
	}
	return cmp.Or(errs...)
}
