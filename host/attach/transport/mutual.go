package transport

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/postern-project/postern/host/attach"
	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/certfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
)

// clientLifetime is long, since an API server reads its certificate only when it starts.
const clientLifetime = 10 * 365 * 24 * time.Hour

// MutualTLS is who egress-listen says it is, and whom it serves.
type MutualTLS struct {
	certificate func() *tls.Certificate
	clientCAs   func() *x509.CertPool
	names       []string // empty allows any
	files       []func() health.Item
}

// NewMutualTLS opens the configured files, and issues from the egress CA what they leave out.
func NewMutualTLS(cfg *config.Config, node nodeinfo.Description, r *roots.Roots, keeper *pki.Keeper, log *slog.Logger) (*MutualTLS, error) {
	m := &MutualTLS{names: cfg.EgressClientName, clientCAs: r.Egress.Pool}
	if cfg.EgressListen == "" {
		return m, nil
	}
	if cfg.EgressClientCAFile != "" {
		pool, err := certfile.OpenPool("egress-client-ca-file", cfg.EgressClientCAFile, log)
		if err != nil {
			return nil, err
		}
		m.clientCAs, m.files = pool.Get, append(m.files, pool.Health)
	} else if _, err := keeper.Ensure("egress-client", r.Egress, pki.Spec{CommonName: "kube-apiserver", Client: true, Lifetime: clientLifetime}); err != nil {
		return nil, err
	}
	if cfg.EgressCertFile != "" {
		pair, err := certfile.OpenPair("egress-cert-file", cfg.EgressCertFile, cfg.EgressKeyFile, log)
		if err != nil {
			return nil, err
		}
		m.certificate, m.files = pair.Get, append(m.files, pair.Health)
		return m, nil
	}
	hosts := roots.Hosts(cfg, node)
	if at, err := netip.ParseAddrPort(cfg.EgressListen); err == nil && !at.Addr().IsUnspecified() {
		hosts = append(hosts, at.Addr().String())
	}
	leaf, err := keeper.Ensure("serving-egress", r.Egress, pki.Spec{CommonName: "postern", Hosts: hosts, Server: true})
	if err != nil {
		return nil, err
	}
	m.certificate = leaf.Certificate
	return m, nil
}

// Wrap returns a listener whose handshakes fail for all but the allowed clients.
func (m *MutualTLS) Wrap(listener net.Listener) net.Listener {
	return tls.NewListener(listener, &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{
			MinVersion:   tls.VersionTLS12,
			Certificates: []tls.Certificate{*m.certificate()},
			ClientAuth:   tls.RequireAndVerifyClientCert, ClientCAs: m.clientCAs(),
			VerifyConnection:       func(state tls.ConnectionState) error { return m.admit(state.PeerCertificates[0]) },
			SessionTicketsDisabled: true,
		}, nil
	}})
}

// admit shuts nodes out even where the cluster's own CA is trusted: each would reach every other.
func (m *MutualTLS) admit(client *x509.Certificate) error {
	switch name := client.Subject.CommonName; {
	case attach.OfNode(client):
		return fmt.Errorf("%.100q is a node's certificate, and only API servers may use egress-listen", name)
	case len(m.names) > 0 && !slices.Contains(m.names, name):
		return fmt.Errorf("%.100q is not listed in egress-client-name", name)
	}
	return nil
}

func (m *MutualTLS) report(context.Context) (items []health.Item) {
	for _, describe := range m.files {
		items = append(items, describe())
	}
	return items
}
