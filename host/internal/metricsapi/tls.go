package metricsapi

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"k8s.io/client-go/util/cert"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/routes"
)

// servingTLS admits only the holder of the API server's own key, so every request has passed its authorizers.
func servingTLS(leaf *pki.Leaf, proxyCertFile string) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS12, ClientAuth: tls.RequireAnyClientCert,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return leaf.Certificate(), nil },
		VerifyConnection: func(state tls.ConnectionState) error {
			want, err := cert.CertsFromFile(proxyCertFile)
			if err == nil && !bytes.Equal(want[0].RawSubjectPublicKeyInfo, state.PeerCertificates[0].RawSubjectPublicKeyInfo) {
				return errors.New("the client is not this machine's API server")
			}
			return err
		},
	}
}

// kubeletTLS reads its files each time, and so follows their renewal.
func (a APIServer) kubeletTLS(node *routes.Node) (*tls.Config, error) {
	pair, err := tls.LoadX509KeyPair(a.KubeletCertFile, a.KubeletKeyFile)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:           tls.VersionTLS12,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil },
		// The standard check takes one name, and a kubelet that someone else runs may be certified for any of the node's.
		InsecureSkipVerify: true,
		VerifyConnection:   func(state tls.ConnectionState) error { return a.verifyKubelet(node, state.PeerCertificates) },
	}, nil
}

func (a APIServer) verifyKubelet(node *routes.Node, chain []*x509.Certificate) error {
	if len(a.KubeletCAFiles) == 0 {
		return nil
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	for _, file := range a.KubeletCAFiles {
		roots, err := cert.CertsFromFile(file)
		if err != nil {
			return err
		}
		for _, root := range roots {
			options.Roots.AddCert(root)
		}
	}
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	if _, err := chain[0].Verify(options); err != nil {
		return err
	}
	hosts := slices.Clone(node.Names)
	for _, ip := range node.IPs {
		hosts = append(hosts, ip.String())
	}
	if !slices.ContainsFunc(hosts, func(host string) bool { return chain[0].VerifyHostname(host) == nil }) {
		return fmt.Errorf("the kubelet's certificate has no name or address of node %s", node.Name)
	}
	return nil
}
