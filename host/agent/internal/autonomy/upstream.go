package autonomy

import (
	"bytes"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/connrotation"

	"github.com/postern-project/postern/host/agent/internal/apicache"
	"github.com/postern-project/postern/host/internal/kubeapi"
)

// As in client-go, a silent connection gets a ping, and is closed if that is not answered.
const pingAfter, pingTimeout = 30 * time.Second, 15 * time.Second

// An upstream calls the API server with each program's own credentials.
type upstream struct {
	access     map[apicache.Client]kubeapi.Access
	transports map[apicache.Client]*http.Transport
	dialer     *connrotation.Dialer
}

func newUpstream(access map[apicache.Client]kubeapi.Access) *upstream {
	u := &upstream{access: access, transports: map[apicache.Client]*http.Transport{}, dialer: connrotation.NewDialer(new(net.Dialer).DialContext)}
	for client, a := range access {
		u.transports[client] = &http.Transport{
			DialTLSContext:    func(ctx context.Context, _, _ string) (net.Conn, error) { return u.dial(ctx, a) },
			ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: pingAfter, PingTimeout: pingTimeout},
		}
	}
	return u
}

// dial reads the files each time, so that it follows their renewal.
func (u *upstream) dial(ctx context.Context, a kubeapi.Access) (net.Conn, error) {
	roots, err := cert.NewPool(a.CAFile)
	if err != nil {
		return nil, err
	}
	pair, err := tls.LoadX509KeyPair(a.CertFile, a.KeyFile)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, offlineAfter)
	defer cancel()
	raw, err := u.dialer.DialContext(ctx, "tcp", a.Address)
	if err != nil {
		return nil, err
	}
	host, _, _ := net.SplitHostPort(a.Address)
	conn := tls.Client(raw, &tls.Config{
		MinVersion: tls.VersionTLS12, RootCAs: roots, ServerName: host, NextProtos: []string{"h2", "http/1.1"},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil },
	})
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	return conn, nil
}

func (u *upstream) send(ctx context.Context, r *request) (*http.Response, error) {
	out, err := http.NewRequestWithContext(ctx, r.method, "https://"+u.access[r.key.Client].Address+r.url.RequestURI(), bytes.NewReader(r.body))
	if err != nil {
		return nil, err
	}
	out.Header = r.header.Clone()
	// The transport then asks for gzip itself, and undoes it.
	out.Header.Del("Accept-Encoding")
	if r.verb != verbOther {
		out.Header.Set("Accept", runtime.ContentTypeProtobuf)
	}
	return u.transports[r.key.Client].RoundTrip(out)
}
