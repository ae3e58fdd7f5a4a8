// Package pki holds a cluster's certificate authorities, and issues and renews certificates from them.
package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/client-go/util/keyutil"
)

const (
	caLifetime = 10 * 365 * 24 * time.Hour
	// DefaultLifetime is how long a certificate lasts unless its Spec says otherwise.
	DefaultLifetime = 365 * 24 * time.Hour
	// backdate lets a host whose clock is a little behind accept a new certificate.
	backdate = time.Hour
)

// CA is one certificate authority.
type CA struct {
	Name     string
	Cert     *x509.Certificate
	PEM      []byte // the content of CertFile
	CertFile string
	KeyFile  string
	key      crypto.Signer
	pool     *x509.CertPool
	chain    []byte // follows each certificate that it signs
	rotation rotation
	latest   *atomic.Pointer[CA] // holds nil until a rotation; nil if the CA is in no Bundle
}

// Spec says what a certificate is for.
type Spec struct {
	CommonName    string
	Organizations []string
	// Serial goes into the subject, to tie the certificate to a record that can be withdrawn.
	Serial string
	// Hosts are the DNS names and IP addresses that it may serve.
	Hosts          []string
	Server, Client bool
	// Lifetime of zero means DefaultLifetime, or the Keeper's.
	Lifetime time.Duration
}

// Pool returns a pool that trusts this authority alone: during a rotation, its old and its new key. Do not add to it.
func (ca *CA) Pool() *x509.CertPool { return ca.Current().pool }

// Sign issues a PEM certificate for public.
func (ca *CA) Sign(public crypto.PublicKey, spec Spec) ([]byte, error) {
	ca, now := ca.Current(), time.Now()
	if spec.Lifetime == 0 {
		spec.Lifetime = DefaultLifetime
	}
	template := spec.template()
	template.NotBefore, template.NotAfter = now.Add(-backdate), now.Add(spec.Lifetime)
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Cert, public, ca.key)
	if err != nil {
		return nil, fmt.Errorf("sign a certificate for %s: %w", spec.CommonName, err)
	}
	return append(encodeCert(der), ca.chain...), nil
}

// Verify checks that this authority issued cert for usage, and that it is valid now.
func (ca *CA) Verify(cert *x509.Certificate, usage x509.ExtKeyUsage) error {
	_, err := cert.Verify(x509.VerifyOptions{Roots: ca.Pool(), KeyUsages: []x509.ExtKeyUsage{usage}})
	return err
}

func (s Spec) template() *x509.Certificate {
	cert := &x509.Certificate{
		Subject:               pkix.Name{CommonName: s.CommonName, Organization: s.Organizations, SerialNumber: s.Serial},
		KeyUsage:              x509.KeyUsageDigitalSignature,
		BasicConstraintsValid: true,
	}
	if s.Server {
		cert.ExtKeyUsage = append(cert.ExtKeyUsage, x509.ExtKeyUsageServerAuth)
	}
	if s.Client {
		cert.ExtKeyUsage = append(cert.ExtKeyUsage, x509.ExtKeyUsageClientAuth)
	}
	for _, host := range slices.Compact(slices.Sorted(slices.Values(s.Hosts))) {
		if ip, err := netip.ParseAddr(host); err == nil {
			cert.IPAddresses = append(cert.IPAddresses, ip.AsSlice())
		} else if host != "" {
			cert.DNSNames = append(cert.DNSNames, host)
		}
	}
	return cert
}

// describes reports whether cert says what the Spec asks for.
func (s Spec) describes(cert *x509.Certificate) bool {
	want := s.template()
	return want.Subject.String() == cert.Subject.String() &&
		slices.Equal(want.ExtKeyUsage, cert.ExtKeyUsage) &&
		slices.Equal(want.DNSNames, cert.DNSNames) &&
		slices.EqualFunc(want.IPAddresses, cert.IPAddresses, net.IP.Equal)
}

// RenewAt is when two thirds of a certificate's life have passed.
func RenewAt(cert *x509.Certificate) time.Time {
	return cert.NotAfter.Add(-cert.NotAfter.Sub(cert.NotBefore.Add(backdate)) / 3)
}

// NewKey returns a new private key and its PEM form.
func NewKey() (crypto.Signer, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	return key, keyPEM, err
}

// ParseKey reads a PEM private key.
func ParseKey(keyPEM []byte) (crypto.Signer, error) {
	key, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	if err != nil {
		return nil, err
	}
	signer, ok := key.(crypto.Signer)
	if !ok {
		return nil, errors.New("the key cannot sign")
	}
	return signer, nil
}

// ParseCert reads the first certificate in a PEM file.
func ParseCert(certPEM []byte) (*x509.Certificate, error) {
	block, _ := pem.Decode(certPEM)
	if block == nil || block.Type != "CERTIFICATE" {
		return nil, errors.New("not a PEM certificate")
	}
	return x509.ParseCertificate(block.Bytes)
}

func encodeCert(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func newCA(name string) (certPEM, keyPEM []byte, err error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return nil, nil, err
	}
	now := time.Now()
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: fmt.Sprintf("postern-%s@%d", name, now.Unix())},
		NotBefore:             now.Add(-backdate),
		NotAfter:              now.Add(caLifetime),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, nil, err
	}
	return encodeCert(der), keyPEM, nil
}

func parseCA(name string, certPEM, keyPEM []byte) (*CA, error) {
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("%s.crt and %[1]s.key: %w", name, err)
	}
	key, ok := pair.PrivateKey.(crypto.Signer)
	if !ok || !pair.Leaf.IsCA {
		return nil, fmt.Errorf("%s.crt is not a certificate authority", name)
	}
	ca := &CA{Name: name, Cert: pair.Leaf, PEM: certPEM, key: key, pool: x509.NewCertPool(), latest: &atomic.Pointer[CA]{}}
	ca.pool.AddCert(pair.Leaf)
	return ca, nil
}
