package supervisor

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/internal/webproxy"
)

const (
	dialTimeout = 15 * time.Second
	// redialAfter starts a fresh attempt beside an unanswered one. The kernel
	// waits ever longer between its own, and would be late to see a link return.
	redialAfter = 2 * time.Second
	// keepAliveAfter is longer than the 30 s after which API clients send a ping of
	// their own, so that an idle node does not pay for both. Go's default is 15 s.
	keepAliveAfter = 40 * time.Second
)

// Dial opens a TLS connection to a server's supervisor. An empty ServerName is taken from hostport.
func Dial(ctx context.Context, hostport string, config *tls.Config) (*tls.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	raw, err := DialTCP(ctx, hostport)
	if err != nil {
		return nil, err
	}
	if config = config.Clone(); config == nil {
		config = &tls.Config{}
	}
	config.MinVersion = tls.VersionTLS13
	config.NextProtos = []string{protocol, "http/1.1"}
	config.DynamicRecordSizingDisabled = true
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(hostport)
	}
	secured := tls.Client(&conn{Conn: raw}, config)
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, fmt.Errorf("TLS handshake with %s: %w", hostport, err)
	}
	return secured, nil
}

// Transport sends https requests to supervisors.
func Transport(config *tls.Config) *http.Transport {
	return &http.Transport{
		DialTLSContext: func(ctx context.Context, _, hostport string) (net.Conn, error) {
			c, err := Dial(ctx, hostport, config)
			if err != nil {
				return nil, err
			}
			return c, nil
		},
		IdleConnTimeout:        idleTimeout / 2,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}
}

// DialTCP connects to hostport, through the proxy in HTTPS_PROXY unless NO_PROXY exempts it.
func DialTCP(ctx context.Context, hostport string) (net.Conn, error) {
	proxy, err := webproxy.For(hostport)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	return firstAnswer(ctx, redialAfter, func() (net.Conn, error) {
		if proxy != nil {
			return webproxy.Dial(ctx, proxy, hostport)
		}
		return (&net.Dialer{KeepAlive: keepAliveAfter}).DialContext(ctx, "tcp", hostport)
	})
}

// firstAnswer calls dial at intervals until one call returns. dial must return when ctx ends.
func firstAnswer(ctx context.Context, interval time.Duration, dial func() (net.Conn, error)) (net.Conn, error) {
	type answer struct {
		conn net.Conn
		err  error
	}
	answers, decided := make(chan answer), make(chan struct{})
	defer close(decided)
	again := time.NewTicker(interval)
	defer again.Stop()
	for first := true; ; first = false {
		if first || ctx.Err() == nil {
			go func() {
				c, err := dial()
				select {
				case answers <- answer{c, err}:
				case <-decided:
					if err == nil {
						_ = c.Close()
					}
				}
			}()
		}
		select {
		case a := <-answers:
			return a.conn, a.err
		case <-again.C:
		}
	}
}
