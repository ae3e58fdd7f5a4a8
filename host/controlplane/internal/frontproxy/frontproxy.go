// Package frontproxy passes on to the API server the requests whose TLS Postern has
// ended, with the identity that the API server would have read from the client's certificate.
package frontproxy

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"

	"github.com/postern-project/postern/host/pki"
)

// The API server's requestheader flags name these.
const (
	userHeader  = "X-Remote-User"
	groupHeader = "X-Remote-Group"
	// credentialHeader is the extra authentication.kubernetes.io/credential-id, by which a certificate is revoked.
	credentialHeader = "X-Remote-Extra-Authentication.kubernetes.io%2fcredential-id"
	headerPrefix     = "x-remote-"
)

// Options say where the API server is, and whom it believes.
type Options struct {
	Address            string
	ServerCA, ClientCA *pki.CA
	// Certificate is the one for which the API server believes the headers.
	Certificate func() *tls.Certificate
	Log         *slog.Logger
}

// New returns the handler.
func New(o Options) http.Handler {
	proxy := func(certificate func() *tls.Certificate, identify func(*httputil.ProxyRequest)) http.Handler {
		return &httputil.ReverseProxy{
			Rewrite: func(r *httputil.ProxyRequest) {
				r.SetURL(&url.URL{Scheme: "https", Host: o.Address})
				r.SetXForwarded()
				r.Out.Host, r.Out.URL.RawQuery = r.In.Host, r.In.URL.RawQuery
				for name := range r.Out.Header {
					if strings.HasPrefix(strings.ToLower(name), headerPrefix) {
						delete(r.Out.Header, name)
					}
				}
				identify(r)
			},
			Transport: &http.Transport{
				DisableCompression: true, MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Minute,
				TLSClientConfig: pki.LocalTLS(o.ServerCA.Pool, func() (*tls.Certificate, error) { return certificate(), nil }),
			},
			FlushInterval: -1,
			ErrorLog:      slog.NewLogLogger(o.Log.Handler(), slog.LevelDebug),
			ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) {
				http.Error(w, "the API server does not answer", http.StatusServiceUnavailable)
			},
		}
	}
	// A request with no valid certificate travels without ours, so nothing in it can be believed by mistake.
	plain := proxy(func() *tls.Certificate { return &tls.Certificate{} }, func(*httputil.ProxyRequest) {})
	certified := proxy(o.Certificate, func(r *httputil.ProxyRequest) {
		cert := r.In.TLS.PeerCertificates[0]
		r.Out.Header.Set(userHeader, cert.Subject.CommonName)
		r.Out.Header[groupHeader] = cert.Subject.Organization
		r.Out.Header.Set(credentialHeader, fmt.Sprintf("X509SHA256=%x", sha256.Sum256(cert.Raw)))
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if valid(r.TLS.PeerCertificates, o.ClientCA) {
			certified.ServeHTTP(w, r)
		} else {
			plain.ServeHTTP(w, r)
		}
	})
}

func valid(chain []*x509.Certificate, ca *pki.CA) bool {
	if len(chain) == 0 || !fitsHeaders(chain[0]) {
		return false
	}
	options := x509.VerifyOptions{Roots: ca.Pool(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	_, err := chain[0].Verify(options)
	return err == nil
}

// fitsHeaders refuses a name that a header would change into another, such as " system:masters".
func fitsHeaders(cert *x509.Certificate) bool {
	for _, name := range append([]string{cert.Subject.CommonName}, cert.Subject.Organization...) {
		if name == "" || name != strings.TrimSpace(name) {
			return false
		}
	}
	return true
}
