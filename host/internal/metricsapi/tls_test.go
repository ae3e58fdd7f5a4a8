package metricsapi

import (
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"net/netip"
	"testing"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/routes"
)

func TestBothEndsAreChecked(t *testing.T) {
	dir := t.TempDir()
	bundle, err := pki.NewBundle()
	if err == nil {
		err = bundle.Write(dir)
	}
	if err != nil {
		t.Fatal(err)
	}
	cas, err := pki.Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	keeper := pki.NewKeeper(dir, 0, slog.New(slog.DiscardHandler))
	issue := func(name string, ca *pki.CA, hosts ...string) (*pki.Leaf, []*x509.Certificate) {
		leaf, err := keeper.Ensure(name, ca, pki.Spec{CommonName: "same", Hosts: hosts, Server: true, Client: true})
		if err != nil {
			t.Fatal(err)
		}
		return leaf, []*x509.Certificate{leaf.Certificate().Leaf}
	}

	proxy, own := issue("proxy", cas.RequestHeader)
	_, other := issue("other", cas.RequestHeader)
	verify := servingTLS(proxy, proxy.CertFile).VerifyConnection
	if verify(tls.ConnectionState{PeerCertificates: own}) != nil || verify(tls.ConnectionState{PeerCertificates: other}) == nil {
		t.Error("the API should admit the API server's key, and no other")
	}

	node := &routes.Node{Name: "shop", Names: []string{"shop"}, IPs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}
	for _, c := range []struct {
		ca   *pki.CA
		host string
		want bool
	}{{cas.NodeServing, "shop", true}, {cas.NodeServing, "192.0.2.1", true}, {cas.NodeServing, "another", false}, {cas.Client, "shop", false}} {
		_, chain := issue("kubelet", c.ca, c.host)
		if err := (APIServer{KubeletCAFiles: []string{cas.NodeServing.CertFile}}).verifyKubelet(node, chain); (err == nil) != c.want {
			t.Errorf("a certificate of %s for %s: %v", c.ca.CertFile, c.host, err)
		}
	}
}
