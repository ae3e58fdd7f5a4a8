//go:build linux

package operate

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/integration/lab"
)

func checkSupervisorMetrics(t *testing.T, server *lab.Server, edge *lab.Host) {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(stored(t, server.Host, "server/tls/server-ca.crt")))
	expect := func(serverName string, h *lab.Host, certificate, token, want string) {
		t.Helper()
		config := &tls.Config{RootCAs: roots, ServerName: serverName}
		if h != nil {
			pair, err := tls.X509KeyPair([]byte(stored(t, h, certificate+".crt")), []byte(stored(t, h, certificate+".key")))
			must(t, err)
			config.Certificates = []tls.Certificate{pair}
		}
		lab.Eventually(t, want, func() error {
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL()+"/metrics", nil)
			if token != "" {
				request.Header.Set("Authorization", "Bearer "+token)
			}
			response, err := (&http.Transport{DialContext: edge.DialContext, TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			if body, _ := io.ReadAll(response.Body); !strings.Contains(response.Status+string(body), want) {
				return fmt.Errorf("%s: %.200s", response.Status, body)
			}
			return nil
		})
	}
	const name, served = supervisor.ServerName, "postern_tunnel_agents 1"
	expect(name, server.Host, "server/tls/client-admin", "", served)
	expect("", server.Host, "server/tls/client-admin", "", "apiserver_request_total")
	expect(name, nil, "", "", "401 Unauthorized")
	expect(name, nil, "", "not-a-token", "401 Unauthorized")
	expect(name, edge, "agent/agent", "", "401 Unauthorized")
	expect(name, edge, "agent/kubelet-client", "", "403 Forbidden")
	server.Kubectl(t, "create", "serviceaccount", "scraper").OK(t)
	token := strings.TrimSpace(server.Kubectl(t, "create", "token", "scraper").OK(t))
	expect(name, nil, "", token, "403 Forbidden")
	server.Kubectl(t, "create", "clusterrolebinding", "scraper", "--clusterrole=system:monitoring", "--serviceaccount=default:scraper").OK(t)
	expect(name, nil, "", token, served)
}
