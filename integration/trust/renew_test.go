//go:build linux

package trust

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
)

// openStream makes a pod that echoes, and connects to it through the egress socket.
func openStream(t *testing.T, server *lab.Server, host *lab.Host, name string) net.Conn {
	t.Helper()
	target := net.JoinHostPort(server.CreatePod(t, host, name).Status.PodIPs[0].IP, "7")
	listener := host.Listen(t, target)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.Copy(conn, conn)
			_ = conn.Close()
		}
	}()
	conn, err := net.Dial("unix", server.EgressSocket())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(lab.WaitLimit))
	_, _ = fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", target)
	response, err := http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: http.MethodConnect}) //nolint:bodyclose // the body is the stream
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatalf("CONNECT: %v, %v", response, err)
	}
	return conn
}

// served returns the certificate that the server's port shows to a client of the protocol.
func served(t *testing.T, server *lab.Server, protocol string) *x509.Certificate {
	t.Helper()
	raw, err := server.Host.DialContext(t.Context(), "tcp", server.Host.Address(6443))
	if err != nil {
		t.Fatal(err)
	}
	defer raw.Close()
	conn := tls.Client(raw, &tls.Config{InsecureSkipVerify: true, NextProtos: []string{protocol, "http/1.1"}}) // it only looks
	if err := conn.HandshakeContext(t.Context()); err != nil {
		t.Fatal(err)
	}
	return conn.ConnectionState().PeerCertificates[0]
}

func TestCertificatesRenewUnderAnOpenStream(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	server := startServer(t, l, "--certificate-lifetime=60s")
	edge := l.Host(t, "edge")
	edge.CutOff(t)
	edge.StartAgent(t, server, "--disable-kubelet").WaitReady(t)
	server.StandInNode(t, edge)
	stream := openStream(t, server, edge, "echo")
	apiServer := server.Host.Processes(t, "kube-apiserver")
	nodeCert := func() *x509.Certificate { return keyPair(t, filepath.Join(edge.DataDir, "agent"), "agent").Leaf }
	last := nodeCert().NotAfter // the latest of the first round

	lab.Eventually(t, "the first certificates have expired", func() error {
		if _, err := stream.Write([]byte("x")); err != nil {
			t.Fatalf("the stream broke: %v", err)
		}
		if _, err := io.ReadFull(stream, make([]byte, 1)); err != nil {
			t.Fatalf("the stream broke: %v", err)
		}
		if left := time.Until(last); left > -time.Second {
			return fmt.Errorf("%s are left", left)
		}
		return nil
	})
	for name, cert := range map[string]*x509.Certificate{
		"node": nodeCert(), "API server": served(t, server, "h2"), "supervisor": served(t, server, supervisorProtocol),
	} {
		if !cert.NotAfter.After(last) {
			t.Errorf("the %s's certificate ended at %s", name, cert.NotAfter)
		}
	}
	// A new pod takes the admin's, the index's and the agent's API credentials, and the API server's for etcd.
	server.StandInPod(t, edge, "web")
	server.WaitKubectl(t, "web", "get", "--raw", podPath("web"))
	if now := server.Host.Processes(t, "kube-apiserver"); fmt.Sprint(now) != fmt.Sprint(apiServer) {
		t.Errorf("the API server was restarted: %v, then %v", apiServer, now)
	}

	for host, file := range map[*lab.Host]string{server.Host: "server/tls/serving-kube-apiserver.crt", edge: "agent/kubelet-serving.crt"} {
		before, _ := pki.ParseCert(read(t, host.DataDir, file))
		contains(t, host.Postern(t, "certificate", "rotate").OK(t), strings.TrimSuffix(filepath.Base(file), ".crt"))
		if after, err := pki.ParseCert(read(t, host.DataDir, file)); err != nil || after.Equal(before) {
			t.Errorf("rotate left %s as it was (%v)", file, err)
		}
		contains(t, host.Postern(t, "certificate", "check").OK(t), file)
	}
	edge.WriteFile(t, filepath.Join(edge.DataDir, "agent/broken.crt"), "junk")
	edge.Postern(t, "certificate", "check").Fails(t, "agent/broken.crt", "damaged")
}
