package autonomy

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/pki"
)

// listen opens a port on loopback, and writes its certificate to caFile. The key
// lasts as long as the process. The dates allow for a machine that boots with no idea of the time.
func listen(caFile string) (net.Listener, error) {
	key, _, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "postern offline cache"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	if err := atomicfile.Write(caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600); err != nil {
		return nil, err
	}
	return tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{"h2", "http/1.1"}, ClientAuth: tls.RequireAnyClientCert,
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
	})
}

// identify goes by the key, which outlasts renewals. Whoever holds it could call the API server with it anyway.
func (p *Proxy) identify(r *http.Request) (apicache.Client, error) {
	for client, key := range p.settings.PublicKeys {
		if bytes.Equal(key, r.TLS.PeerCertificates[0].RawSubjectPublicKeyInfo) {
			return client, nil
		}
	}
	return "", errors.New("this port serves only this node's kubelet and kube-proxy")
}
