package roots

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/postern-project/postern/host/certfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
)

// Serving is the certificate of the port where agents connect.
type Serving struct {
	ca     *pki.CA
	issued *pki.Leaf      // nil if files is not
	files  *certfile.Pair // tls-cert-file

	mu              sync.Mutex // guards the rest
	plain, endorsed *tls.Certificate
}

// NewServing opens tls-cert-file, or else issues a certificate.
func NewServing(cfg *config.Config, node nodeinfo.Description, r *Roots, keeper *pki.Keeper, log *slog.Logger) (s *Serving, err error) {
	s = &Serving{ca: r.Tunnel}
	if cfg.TLSCertFile != "" {
		s.files, err = certfile.OpenPair("tls-cert-file", cfg.TLSCertFile, cfg.TLSKeyFile, log)
	} else {
		s.issued, err = keeper.Ensure("serving-tunnel", r.Tunnel, pki.Spec{CommonName: "postern", Hosts: append(Hosts(cfg, node), join.ServerName), Server: true})
	}
	return s, err
}

// Hosts returns the names and addresses by which clients may know this server.
func Hosts(cfg *config.Config, node nodeinfo.Description) []string {
	hosts := slices.Concat([]string{"localhost", "127.0.0.1", "::1"}, node.Names(), cfg.TLSSAN)
	for _, ip := range append(node.IPs(), cfg.AdvertiseAddress, cfg.BindAddress) {
		if ip.IsValid() && !ip.IsUnspecified() {
			hosts = append(hosts, ip.String())
		}
	}
	return hosts
}

// Certificate returns the newest certificate.
func (s *Serving) Certificate() *tls.Certificate {
	if s.files == nil {
		return s.issued.Certificate()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if current := s.files.Get(); current != s.plain {
		s.plain, s.endorsed = current, s.endorse(current)
	}
	return s.endorsed
}

// endorse adds to the chain the tunnel CA's own certificate for the same key.
// So one handshake satisfies both agents that know the file's issuer and agents that have a token.
func (s *Serving) endorse(pair *tls.Certificate) *tls.Certificate {
	text, err := s.ca.Sign(pair.Leaf.PublicKey, pki.Spec{
		CommonName: "postern", Hosts: []string{join.ServerName}, Server: true, Lifetime: time.Until(pair.Leaf.NotAfter),
	})
	if err != nil {
		return pair
	}
	block, _ := pem.Decode(text)
	endorsed := *pair
	endorsed.Certificate = append(slices.Clone(pair.Certificate), block.Bytes)
	return &endorsed
}

func supervisorOptions(cfg *config.Config, s *Serving) supervisor.Options {
	host := ""
	if cfg.BindAddress.IsValid() {
		host = cfg.BindAddress.String()
	}
	return supervisor.Options{Address: net.JoinHostPort(host, strconv.Itoa(cfg.SupervisorPort)), Certificate: s.Certificate}
}

func servingCheck(s *Serving) health.Out {
	return health.Out{Check: health.Check{Name: "serving", Report: func(context.Context) []health.Item {
		if s.files == nil {
			return nil
		}
		return []health.Item{s.files.Health()}
	}}}
}
