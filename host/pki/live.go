package pki

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"path/filepath"
	"slices"

	"github.com/postern-project/postern/host/token"
)

// Follow puts a Bundle in force that has been written to the same directory.
func (a *Authorities) Follow(b Bundle) error {
	next, err := b.authorities(filepath.Dir(a.ServiceKeyFile))
	if err != nil {
		return err
	}
	// The server CA goes last, since Step reads it.
	for i, s := range slices.Backward(a.slots()) {
		(*s.ca).latest.Store(*next.slots()[i].ca)
	}
	return nil
}

// Step returns that of the Bundle in force.
func (a *Authorities) Step() Step { return a.Server.Current().rotation.Step }

// Pins returns each CA hash that a token of this cluster may have.
func (a *Authorities) Pins() (hashes []string) {
	for _, file := range a.serverCAFiles() {
		hashes = append(hashes, token.HashCA(file))
	}
	return hashes
}

// ServerCAFor returns the server CA file that has the hash, or else the present one.
func (a *Authorities) ServerCAFor(hash string) []byte {
	files := a.serverCAFiles()
	return files[max(0, slices.IndexFunc(files, func(file []byte) bool { return token.HashCA(file) == hash }))]
}

func (a *Authorities) serverCAFiles() [][]byte {
	ca := a.Server.Current()
	return append([][]byte{ca.PEM}, ca.rotation.Pinned...)
}

// WasAgent reports whether cert would be valid for a node, had its CA not been dropped. A dropped key
// may be in anyone's hands, so that alone proves nothing.
func (a *Authorities) WasAgent(cert *x509.Certificate) bool {
	roots := x509.NewCertPool()
	for _, file := range a.Agent.Current().rotation.FormerAgentCAs {
		addFirst(roots, file)
	}
	_, err := cert.Verify(x509.VerifyOptions{Roots: roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	return err == nil
}

// addFirst leaves out the rest of a file: an operator's CA may come with a root that signs much else.
func addFirst(pool *x509.CertPool, file []byte) {
	if cert, err := ParseCert(file); err == nil {
		pool.AddCert(cert)
	}
}

// Current returns the authority as it is now. The fields of a CA stay as they were when it was opened, while its methods follow a rotation.
func (ca *CA) Current() *CA {
	if ca.latest == nil {
		return ca
	}
	return cmp.Or(ca.latest.Load(), ca)
}

// LocalTLS is for a client of one of Postern's own programs, each of which is also called localhost. It asks for the roots at each handshake.
func LocalTLS(roots func() *x509.CertPool, certificate func() (*tls.Certificate, error)) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		// The check is below, since RootCAs could not change.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			_, err := state.PeerCertificates[0].Verify(ServerOptions(state, roots(), "localhost"))
			return err
		},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate() },
	}
}

// ServerOptions verify the chain that a server has sent.
func ServerOptions(state tls.ConnectionState, roots *x509.CertPool, name string) x509.VerifyOptions {
	options := x509.VerifyOptions{Roots: roots, DNSName: name, Intermediates: x509.NewCertPool()}
	for _, cert := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(cert)
	}
	return options
}
