package link

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"

	"github.com/postern-project/postern/host/attach/internal/handshake"
	"github.com/postern-project/postern/host/certfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/token"
)

// credentials prove an agent's node. The files are read anew for each connection, since they rotate.
type credentials struct {
	claim       http.Header
	certificate *certfile.Pair // may be nil
	accountFile string
	account     atomic.Pointer[string] // the last that could be read
	password    string
}

func newCredentials(cfg *config.Config, joinToken token.Token, log *slog.Logger) (c *credentials, err error) {
	c = &credentials{accountFile: cfg.ServiceAccountTokenFile, password: joinToken.Password}
	if c.claim, err = handshake.Claim(cfg.NodeName, cfg.EgressAllow); err != nil {
		return nil, err
	}
	if c.accountFile != "" {
		if err := c.readAccount(); err != nil {
			return nil, fmt.Errorf("service-account-token-file: %w; project a token there, as configs/attached/agent.yaml does", err)
		}
	}
	if cfg.ClientCertFile != "" {
		c.certificate, err = certfile.OpenPair("client-cert-file", cfg.ClientCertFile, cfg.ClientKeyFile, log)
	}
	return c, err
}

func (c *credentials) readAccount() error {
	text, err := config.ReadTokenFile(c.accountFile)
	if err == nil {
		c.account.Store(&text)
	}
	return err
}

// header never holds the kubeconfig's own token, with which a server could act as this agent in the cluster.
func (c *credentials) header() http.Header {
	request := http.Request{Header: c.claim.Clone()}
	if c.accountFile != "" {
		_ = c.readAccount() // the last one serves until it expires, and the server then says so
		request.Header.Set("Authorization", "Bearer "+*c.account.Load())
	} else if c.password != "" {
		request.SetBasicAuth(token.AgentUser, c.password)
	}
	return request.Header
}

func (c *credentials) clientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	if c.certificate == nil {
		return &tls.Certificate{}, nil
	}
	return c.certificate.Get(), nil
}
