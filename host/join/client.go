package join

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/postern-project/postern/host/internal/clockskew"
	"github.com/postern-project/postern/host/join/internal/proof"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/token"
)

// callTimeout bounds each step of a join.
const callTimeout = 15 * time.Second

// ErrUntrusted means that a server's certificate is not from the expected authority.
var ErrUntrusted = errors.New("the server's certificate is not valid under the cluster's CA")

// Client calls one server's supervisor.
type Client struct {
	// Address is the server's host and port.
	Address string
	// CA is the certificate authority that the server must prove, in PEM.
	CA       []byte
	password string // empty if the client has a certificate instead
	http     *http.Client
}

// Address returns the host and port in a server's URL.
func Address(serverURL string) (string, error) {
	u, err := url.Parse(serverURL)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" {
		return "", errors.New("server is not a URL such as https://192.0.2.10:6443")
	}
	if u.Port() == "" {
		return net.JoinHostPort(u.Hostname(), "443"), nil
	}
	return u.Host, nil
}

// TLSConfig trusts the supervisors under ca. Certificate may be nil.
func TLSConfig(ca []byte, certificate *tls.Certificate) *tls.Config {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	config := &tls.Config{
		MinVersion: tls.VersionTLS13,
		// The check is below: it is for ServerName, while SNI keeps the host that a load balancer may route on.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			cert, options := state.PeerCertificates[0], pki.ServerOptions(state, roots, ServerName)
			if _, err := cert.Verify(options); err != nil {
				return cmp.Or(clockskew.Explain(cert, options, time.Now()), fmt.Errorf("%w: %w", ErrUntrusted, err))
			}
			return nil
		},
	}
	if certificate != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate, nil }
	}
	return config
}

// NewClient returns a Client that proves itself with a node's certificate.
func NewClient(address string, ca []byte, certificate *tls.Certificate) *Client {
	transport := supervisor.Transport(TLSConfig(ca, certificate))
	// Calls are rare, and an idle connection for each node would cost the server memory.
	transport.DisableKeepAlives = true
	return &Client{Address: address, CA: ca, http: &http.Client{Transport: transport}}
}

// NewPollingClient is NewClient for one request after another. It keeps its
// connection between them, since a handshake is ten times the size of a poll.
func NewPollingClient(address string, ca []byte, certificate *tls.Certificate) *Client {
	return &Client{Address: address, CA: ca, http: &http.Client{Transport: supervisor.Transport(TLSConfig(ca, certificate))}}
}

// Learn fetches the server's certificate authority and returns a Client that proves
// itself with the token. A full token pins the authority. With a short one the server
// must show that it knows the password, which is not sent before then.
func Learn(ctx context.Context, serverURL string, t token.Token) (*Client, error) {
	address, err := Address(serverURL)
	if err != nil {
		return nil, err
	}
	ca, err := fetchCA(ctx, address, t)
	if err != nil {
		return nil, fmt.Errorf("join %s: %w", address, err)
	}
	client := NewClient(address, ca, nil)
	client.password = t.Password
	return client, nil
}

func fetchCA(ctx context.Context, address string, t token.Token) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	// Nothing that comes over this connection is believed until the token has vouched for it.
	conn, err := supervisor.Dial(ctx, address, &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	state := conn.ConnectionState()
	binding, err := proof.Binding(&state)
	if err != nil {
		return nil, err
	}
	header := http.Header{}
	if t.CAHash == "" {
		header.Set(proofHeader, proof.Of(proof.Hash(t.Password), "node", binding, nil))
	} else {
		header.Set(pinHeader, t.CAHash)
	}
	ca, vouched, err := requestCA(conn, address, header)
	switch {
	case err != nil:
		return nil, err
	case t.CAHash != "" && token.HashCA(ca) != t.CAHash:
		return nil, refuse(http.StatusForbidden, "the server's CA hash is %s, but the token pins %s; the token is for another cluster, or something else answers at this address", token.HashCA(ca), t.CAHash)
	case t.CAHash == "" && !token.Equal(vouched, proof.Of(proof.Hash(t.Password), "server", binding, ca)):
		return nil, refuse(http.StatusForbidden, "what answers at this address does not know the token; check server, and that no proxy on the way opens TLS")
	}
	return ca, nil
}

func requestCA(conn net.Conn, address string, header http.Header) (ca []byte, vouched string, err error) {
	request := &http.Request{Method: http.MethodGet, URL: &url.URL{Host: address, Path: CAPath}, Header: header, Close: true}
	if err := request.Write(conn); err != nil {
		return nil, "", err
	}
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxBody)), request)
	if err != nil {
		return nil, "", err
	}
	defer response.Body.Close()
	if err := Check(response); err != nil {
		return nil, "", err
	}
	ca, err = io.ReadAll(response.Body)
	return ca, response.Header.Get(proofHeader), err
}

// Do sends a request. An answer other than 2xx comes back as a *Refusal.
func (c *Client) Do(ctx context.Context, method, path string, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "https://"+c.Address+path, body)
	if err != nil {
		return nil, err
	}
	if c.password != "" {
		request.SetBasicAuth(token.AgentUser, c.password)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	if err := Check(response); err != nil {
		return nil, err
	}
	return response, nil
}

// Join asks for the node's certificates.
func (c *Client) Join(ctx context.Context, request Request) (Grant, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return Grant{}, err
	}
	grant, err := call[Grant](ctx, c, http.MethodPost, JoinPath, body)
	if err != nil {
		return Grant{}, fmt.Errorf("join %s: %w", c.Address, err)
	}
	return grant, nil
}

// Servers lists the live servers.
func (c *Client) Servers(ctx context.Context) ([]Server, error) {
	return call[[]Server](ctx, c, http.MethodGet, ServersPath, nil)
}

func call[T Grant | []Server](ctx context.Context, c *Client, method, path string, body []byte) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := c.Do(ctx, method, path, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	err = json.NewDecoder(io.LimitReader(response.Body, maxBody)).Decode(&answer)
	return answer, err
}
