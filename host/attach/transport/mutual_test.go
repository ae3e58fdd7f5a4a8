package transport

import (
	"crypto/tls"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
)

func TestOnlyAPIServersPassTheHandshake(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	log, dir := slog.New(slog.DiscardHandler), t.TempDir()
	own, _ := pki.DeriveCA("egress", [32]byte{1})
	cluster, _ := pki.DeriveCA("cluster", [32]byte{2})
	keeper, caFile := pki.NewKeeper(dir, 0, log), filepath.Join(dir, "ca.crt")
	must(os.WriteFile(caFile, cluster.PEM, 0o600))
	for _, c := range []struct {
		ca          *pki.CA
		name, group string
		only        []string
		admitted    bool
	}{
		{cluster, "kube-apiserver", "any", nil, true},
		{cluster, "kube-apiserver", "any", []string{"kube-apiserver"}, true},
		{cluster, "someone", "any", []string{"kube-apiserver"}, false},
		{cluster, "system:node:edge", "system:nodes", nil, false},
		{own, "kube-apiserver", "any", nil, false},
	} {
		cfg := &config.Config{}
		cfg.EgressListen, cfg.EgressClientCAFile, cfg.EgressClientName = "127.0.0.1:0", caFile, c.only
		m, err := NewMutualTLS(cfg, nodeinfo.Description{Name: "server"}, &roots.Roots{Egress: own}, keeper, log)
		must(err)
		leaf, err := keeper.Ensure("client", c.ca, pki.Spec{CommonName: c.name, Organizations: []string{c.group}, Client: true})
		must(err)
		listener, err := net.Listen("tcp", cfg.EgressListen)
		must(err)
		go func() {
			if conn, err := tls.Dial("tcp", listener.Addr().String(), &tls.Config{
				RootCAs:              own.Pool(),
				GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return leaf.Certificate(), nil },
			}); err == nil {
				_, _ = conn.Read(make([]byte, 1))
				_ = conn.Close()
			}
		}()
		conn, err := m.Wrap(listener).Accept()
		must(err)
		if err := conn.(*tls.Conn).Handshake(); (err == nil) != c.admitted {
			t.Errorf("%s of %s, only %v: %v", c.name, c.ca.Name, c.only, err)
		}
		_, _ = conn.Close(), listener.Close()
	}
}
