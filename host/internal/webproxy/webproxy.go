// Package webproxy connects through the HTTP proxy in HTTPS_PROXY.
package webproxy

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"sync"

	"golang.org/x/net/http/httpproxy"

	"github.com/postern-project/postern/host/internal/hostaddr"
	"github.com/postern-project/postern/host/plaintext"
)

const maxHeaderBytes = 64 << 10

var proxyPorts = map[string]string{"http": "80", "https": "443"}

// exempt is a set of host:port. Like the variables that it amends, it belongs to the process.
var exempt sync.Map

// Exempt keeps connections to hostport from the proxy. A server calls it for the other servers.
func Exempt(hostport string) { exempt.Store(hostport, nil) }

// For returns nil for a direct connection. No error quotes the variable: it may hold a password.
func For(hostport string) (*url.URL, error) {
	if _, inside := exempt.Load(hostport); inside {
		return nil, nil
	}
	proxy, err := httpproxy.FromEnvironment().ProxyFunc()(&url.URL{Scheme: "https", Host: hostport})
	if err != nil || proxy != nil && proxyPorts[proxy.Scheme] == "" {
		return nil, errors.New("HTTPS_PROXY names no HTTP proxy: write it as http://HOST:PORT or https://HOST:PORT")
	}
	// A server that is a node dials itself at its advertised address.
	if to, err := netip.ParseAddrPort(hostport); proxy != nil && err == nil && hostaddr.InterfaceOf(to.Addr()) != "" {
		return nil, nil
	}
	return proxy, nil
}

// Dial has the proxy connect to hostport, which must not be the first to speak.
func Dial(ctx context.Context, proxy *url.URL, hostport string) (net.Conn, error) {
	address := net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), proxyPorts[proxy.Scheme]))
	dial := new(net.Dialer).DialContext
	if proxy.Scheme == "https" {
		dial = new(tls.Dialer).DialContext
	}
	c, err := dial(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the proxy in HTTPS_PROXY: %w", err)
	}
	keep := context.AfterFunc(ctx, func() { _ = c.Close() })
	err = askProxy(c, proxy.User, hostport)
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("proxy %s did not connect to %s: %w; check HTTPS_PROXY, or list that host in NO_PROXY", address, hostport, err)
	}
	return c, nil
}

func askProxy(c net.Conn, user *url.Userinfo, hostport string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: hostport}, Host: hostport, Header: http.Header{}}
	if user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(c); err != nil {
		return err
	}
	// A TLS server never speaks first, so the buffer swallows nothing. The body
	// is the connection itself, and is left open.
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(c, maxHeaderBytes)), request)
	if err != nil {
		return err
	}
	if response.StatusCode/100 != 2 {
		return fmt.Errorf("it answered %s", plaintext.Line(response.Status, 100))
	}
	return nil
}
