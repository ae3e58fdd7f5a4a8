// Package tunneltest runs real tunnel servers and agents on loopback, for tests and benchmarks.
package tunneltest

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

const nodeHeader = "Test-Node"

// Certificate is self-signed, and valid for 127.0.0.1.
var Certificate = sync.OnceValue(func() *tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		panic(err)
	}
	template := &x509.Certificate{NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		panic(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		panic(err)
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
})

// ClientTLS trusts Certificate.
func ClientTLS() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(Certificate().Leaf)
	return &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS13}
}

// Authenticate believes the name that Options gives an agent.
func Authenticate(r *http.Request) (string, error) {
	if node := r.Header.Get(nodeHeader); node != "" {
		return node, nil
	}
	return "", errors.New("no credentials")
}

// Serve serves s on address until the test ends or stop is called, and returns where it listens.
// It does not call s.Start, so no agent is expected that has not been seen.
func Serve(t testing.TB, s *tunnel.Server, address string) (bound string, stop func()) {
	t.Helper()
	port := supervisor.New(supervisor.Options{Address: address, Certificate: Certificate}, s.Routes(), slog.New(slog.DiscardHandler))
	if err := port.Start(); err != nil {
		t.Fatal(err)
	}
	stop = sync.OnceFunc(func() {
		port.Close()
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		s.Close(ctx)
	})
	t.Cleanup(stop)
	return port.Addr().String(), stop
}

// Options are those of an agent for node that dials whatever it is asked to.
func Options(node string, seeds ...string) tunnel.ClientOptions {
	return tunnel.ClientOptions{
		Seeds:  seeds,
		TLS:    ClientTLS,
		Header: func() http.Header { return http.Header{nodeHeader: {node}} },
		Dial: func(ctx context.Context, target tunnel.Target) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", target.Address)
		},
		Drain: 10 * time.Millisecond,
		Log:   slog.New(slog.DiscardHandler),
	}
}

// Run runs c until the test ends or stop is called, which returns once it has drained.
func Run(t testing.TB, c *tunnel.Client) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { c.Run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// AwaitSessions waits until c has exactly n sessions.
func AwaitSessions(t testing.TB, c *tunnel.Client, n int) {
	t.Helper()
	timeout := time.After(time.Minute)
	for changed := c.Changed(); len(c.Connected()) != n; changed = c.Changed() {
		select {
		case <-changed:
		case <-timeout:
			t.Fatalf("the agent has sessions to %v, want %d", c.Connected(), n)
		}
	}
}
