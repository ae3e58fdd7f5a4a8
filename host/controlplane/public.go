package controlplane

import (
	"crypto/tls"
	"net/http"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/controlplane/internal/frontproxy"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
)

// openRoutes answer without credentials, as k3s's do: balancers check the one, and install scripts fetch the other.
func openRoutes(a *pki.Authorities) supervisor.Outs {
	answer := func(contentType string, body func() []byte) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", contentType)
			_, _ = w.Write(body())
		})
	}
	return supervisor.Outs{Routes: []supervisor.Route{
		{Pattern: "/ping", Handler: answer("text/plain", func() []byte { return []byte("pong") })},
		{Pattern: "/cacerts", Handler: answer("text/plain", func() []byte { return a.Server.Current().PEM })},
	}}
}

// public is nil where the API server has its own port, or TLS settings that only it can apply.
func (c *ControlPlane) public() *supervisor.Public {
	ownTLS := slices.ContainsFunc(c.cfg.KubeAPIServerArg, func(arg string) bool {
		name, _, _ := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		return slices.ContainsFunc([]string{"tls-cert-file", "tls-sni-cert-key", "tls-cipher-suites", "tls-min-version", "client-ca-file", "requestheader-"},
			func(prefix string) bool { return strings.HasPrefix(name, prefix) })
	})
	if !c.ports.Inner.IsValid() || ownTLS {
		return nil
	}
	api := frontproxy.New(frontproxy.Options{
		Address: c.ports.Inner.String(), ServerCA: c.authorities.Server, ClientCA: c.authorities.Client,
		Certificate: c.certs.frontProxy.Certificate, Log: c.log,
	})
	open := openRoutes(c.authorities).Routes
	return &supervisor.Public{
		TLS: &tls.Config{
			MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}, ClientAuth: tls.RequestClientCert,
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.certs.serving.Certificate(), nil },
		},
		// No ServeMux, which would rewrite the paths that the API's proxy routes must get as they are.
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if at := slices.IndexFunc(open, func(route supervisor.Route) bool { return route.Pattern == r.URL.Path }); at >= 0 {
				open[at].Handler.ServeHTTP(w, r)
			} else {
				api.ServeHTTP(w, r)
			}
		}),
	}
}
