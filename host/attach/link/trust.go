package link

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/postern-project/postern/host/attach/internal/handshake"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/certfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/clockskew"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/token"
)

const (
	learnPause   = time.Second
	relearnPause = 5 * time.Second
)

// trust is how an agent tells a server from anything else at its address. It has
// one source: server-ca-file, else the join token, else the cluster's own CA.
type trust struct {
	server, host string
	source       string // in words
	roots        func() *x509.CertPool
	log          *slog.Logger

	token   token.Token // zero unless it is the source
	vouched atomic.Pointer[x509.CertPool]
	relearn chan struct{} // holds at most one request to ask the token again
}

func newTrust(cfg *config.Config, joinToken token.Token, access *rest.Config, log *slog.Logger) (*trust, error) {
	server, err := url.Parse(cfg.Server)
	if err != nil {
		return nil, err
	}
	t := &trust{server: cfg.Server, host: server.Hostname(), log: log, relearn: make(chan struct{}, 1)}
	path := cfg.ServerCAFile
	switch pool := x509.NewCertPool(); {
	case path != "":
		t.source = "server-ca-file"
	case joinToken.Password != "":
		t.source, t.token, t.roots = "the CA that the token vouches for", joinToken, t.vouched.Load
		t.vouched.Store(pool)
		return t, nil
	case pool.AppendCertsFromPEM(access.CAData):
		t.source, t.roots = "the kubeconfig's CA", func() *x509.CertPool { return pool }
		return t, nil
	case access.CAFile != "":
		t.source, path = "the kubeconfig's CA", access.CAFile
	default:
		return nil, errors.New("the kubeconfig names no CA by which to verify servers; set server-ca-file")
	}
	file, err := certfile.OpenPool(t.source, path, log)
	if err != nil {
		return nil, err
	}
	t.roots = file.Get
	return t, nil
}

// verify takes a chain for the configured host, or one in which the CA certifies the server's key as a Postern server's.
func (t *trust) verify(chain []*x509.Certificate) error {
	leaf, roots := chain[0], t.roots()
	for _, cert := range chain {
		// A node chooses the names in its serving certificate, which the cluster's CA may have signed.
		if handshake.OfNode(cert) {
			return errors.New("the server shows a node's certificate, which never passes for a server's")
		}
	}
	for i, cert := range chain {
		if bytes.Equal(cert.RawSubjectPublicKeyInfo, leaf.RawSubjectPublicKeyInfo) &&
			handshake.Verify(chain[i:i+1], x509.VerifyOptions{Roots: roots, DNSName: join.ServerName}) == nil {
			return nil
		}
	}
	err := handshake.Verify(chain, x509.VerifyOptions{Roots: roots, DNSName: t.host})
	if err == nil {
		return nil
	}
	for _, name := range []string{join.ServerName, t.host} {
		if skew := clockskew.Explain(leaf, x509.VerifyOptions{Roots: roots, DNSName: name}, time.Now()); skew != nil {
			return skew
		}
	}
	cure := "set server-ca-file to server/tls/tunnel-ca.crt of a server, or to the issuer of its tls-cert-file"
	if t.token.Password != "" {
		cure = "check that all servers have the same token, and that this agent has their agent token"
		background.Wake(t.relearn)
	}
	return fmt.Errorf("the server's certificate is not valid under %s (%w); %s", t.source, err, cure)
}

// learn has the token vouch for a CA. It tries until a server answers or refuses.
func (t *trust) learn(ctx context.Context) error {
	if t.token.Password == "" {
		return nil
	}
	client, err := retry.Until(ctx, retry.Policy{Pause: learnPause, Final: join.Final, Log: t.log, Warning: "Cannot reach a server; trying again"},
		func() (*join.Client, error) { return join.Learn(ctx, t.server, t.token) })
	if err == nil {
		pool := x509.NewCertPool()
		pool.AppendCertsFromPEM(client.CA)
		t.vouched.Store(pool)
	}
	return err
}

// follow learns again whenever a server is not trusted: the servers may have a new token, and the same agent token.
func (t *trust) follow(ctx context.Context) {
	for ok := true; ok; ok = background.Pause(ctx, relearnPause) {
		select {
		case <-t.relearn:
			// The tunnel's own complaint says what is wrong.
			_ = t.learn(ctx)
		case <-ctx.Done():
		}
	}
}
