package link

import (
	"crypto"
	"crypto/x509"
	"testing"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
)

func TestWhichCertificatesPassForAServers(t *testing.T) {
	trusted, _ := pki.DeriveCA("trusted", [32]byte{1})
	foreign, _ := pki.DeriveCA("foreign", [32]byte{2})
	key, _, _ := pki.NewKey()
	other, _, _ := pki.NewKey()
	sign := func(ca *pki.CA, key crypto.Signer, host string, groups ...string) *x509.Certificate {
		text, err := ca.Sign(key.Public(), pki.Spec{CommonName: "any", Organizations: groups, Hosts: []string{host}, Server: true})
		if err != nil {
			t.Fatal(err)
		}
		cert, _ := pki.ParseCert(text)
		return cert
	}
	const host = "tunnel.example.com"
	for name, c := range map[string]struct {
		chain  []*x509.Certificate
		passes bool
	}{
		"for the configured host":        {[]*x509.Certificate{sign(trusted, key, host)}, true},
		"a server's own":                 {[]*x509.Certificate{sign(trusted, key, join.ServerName)}, true},
		"from a file, endorsed":          {[]*x509.Certificate{sign(foreign, key, host), sign(trusted, key, join.ServerName)}, true},
		"with another key's endorsement": {[]*x509.Certificate{sign(foreign, key, host), sign(trusted, other, join.ServerName)}, false},
		"for another host":               {[]*x509.Certificate{sign(trusted, key, "other.example.com")}, false},
		"of another CA":                  {[]*x509.Certificate{sign(foreign, key, join.ServerName), foreign.Cert}, false},
		"a kubelet's":                    {[]*x509.Certificate{sign(trusted, key, host, "system:nodes")}, false},
		"a kubelet's, as an endorsement": {[]*x509.Certificate{sign(foreign, key, host), sign(trusted, key, join.ServerName, "system:nodes")}, false},
	} {
		if err := (&trust{host: host, roots: trusted.Pool}).verify(c.chain); (err == nil) != c.passes {
			t.Errorf("%s: %v", name, err)
		}
	}
}
