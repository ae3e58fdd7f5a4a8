// Package mutual gives the peers their TLS settings.
package mutual

import (
	"crypto/tls"
	"crypto/x509"
	"log"
	"path/filepath"
)

// TLS serves both ends with the one certificate in dir, which is also their authority. It exits if that cannot be read.
func TLS(dir string) *tls.Config {
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"))
	if err != nil {
		log.Fatal(err)
	}
	ca := x509.NewCertPool()
	ca.AddCert(pair.Leaf)
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: ca, ClientCAs: ca, ClientAuth: tls.RequireAndVerifyClientCert}
}
