//go:build linux

package rotation

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// The short run leaves it out, since it restarts nine API servers. Package nodes rotates the CAs of one, under real pods.
var rotateCA = rotation{
	name: "CAs", args: []string{"certificate", "rotate-ca", "--grace=0s"}, steps: caSteps(), onlyWithKill: true,
	before: func(t *testing.T, c *cluster) func() {
		tlsDir := dirOf(c.servers[0]).TLS()
		former, err := pki.ReadBundle(tlsDir)
		must(t, err)
		etcdClient, err := tls.LoadX509KeyPair(filepath.Join(tlsDir, "etcd/client.crt"), filepath.Join(tlsDir, "etcd/client.key"))
		must(t, err)
		etcdPeer, err := tls.LoadX509KeyPair(filepath.Join(tlsDir, "etcd/peer-server-client.crt"), filepath.Join(tlsDir, "etcd/peer-server-client.key"))
		must(t, err)
		admin, err := tls.LoadX509KeyPair(filepath.Join(tlsDir, "client-admin.crt"), filepath.Join(tlsDir, "client-admin.key"))
		must(t, err)
		wantAdmitted := func(want bool) {
			t.Helper()
			for _, s := range c.servers {
				for port, pair := range map[uint16]tls.Certificate{2379: etcdClient, 2380: etcdPeer, 6443: admin} {
					if err := admits(s, port, pair); (err == nil) != want {
						t.Errorf("port %d of %s, with a certificate of the first CAs: %v", port, s.Host.Name, err)
					}
				}
			}
		}
		wantAdmitted(true)
		streams, pids := map[*lab.Server]func() error{}, map[*lab.Server]int{}
		for _, s := range c.servers {
			streams[s], pids[s] = openStream(t, traffic.Route{Socket: s.EgressSocket(), Target: c.pod}), s.PID()
		}
		return func() {
			wantAdmitted(false)
			for _, s := range c.servers {
				now, err := pki.ReadBundle(dirOf(s).TLS())
				must(t, err)
				for _, name := range pki.BundleFiles() {
					if string(now[name]) == string(former[name]) {
						t.Errorf("%s still has the former %s", s.Host.Name, name)
					}
				}
				if status := postern[certificates.CAStatus](t, s, "certificate", "rotate-ca", "--status"); status.Stage != certificates.CASettled || len(status.Lagging) > 0 {
					t.Errorf("%s says %+v", s.Host.Name, status)
				}
				if s.PID() == pids[s] {
					must(t, streams[s]())
				}
			}
		}
	},
}

func caSteps() (steps []string) {
	for _, stage := range []certificates.CAStage{certificates.CATrusting, certificates.CAReissuing, certificates.CADropping} {
		for _, reached := range []string{"the keys are stored", "a server may restart", "the nodes are told"} {
			steps = append(steps, fmt.Sprintf("%s\" stage=%s", reached, stage))
		}
	}
	return steps
}

// admits returns nil if the port takes the certificate.
func admits(s *lab.Server, port uint16, pair tls.Certificate) error {
	client := &http.Client{Timeout: lab.WaitLimit, Transport: &http.Transport{
		DialContext: s.Host.DialContext, ForceAttemptHTTP2: port == 2379, DisableKeepAlives: true,
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true, GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }},
	}}
	response, err := client.Get("https://" + s.Host.Address(port) + "/version")
	if err != nil {
		return err
	}
	if _ = response.Body.Close(); response.StatusCode == http.StatusUnauthorized {
		return fmt.Errorf("it answers %s", response.Status)
	}
	return nil
}

// openStream keeps one connection to the pod. Each call of the result uses it.
func openStream(t *testing.T, route traffic.Route) (use func() error) {
	conn, err := route.Ask()
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	reader := bufio.NewReader(conn)
	use = func() error {
		_ = conn.SetDeadline(time.Now().Add(lab.WaitLimit))
		_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: pod\r\n\r\n")
		response, err := http.ReadResponse(reader, nil)
		if err != nil {
			return fmt.Errorf("the stream through %s broke: %w", route.Socket, err)
		}
		defer response.Body.Close()
		_, err = io.Copy(io.Discard, response.Body)
		return err
	}
	must(t, traffic.Answer(conn), use())
	return use
}
