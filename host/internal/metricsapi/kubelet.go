package metricsapi

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/routes"
)

// maxAnswer bounds what a kubelet may send, after decompression. A container takes about 1 KB.
const maxAnswer = 4 << 20

// kubelets reads from nodes as the API server does: by way of the policies and the tunnels.
// Its nodes/proxy would be shorter, but fails where it dials a node by a name that only the index knows.
type kubelets struct{ transport http.RoundTripper }

func newKubelets(apiServer APIServer, router *egress.Router, index *routes.Index) kubelets {
	return kubelets{&http.Transport{
		// A handshake weighs more than an answer.
		IdleConnTimeout: keepFor, MaxIdleConns: 1024, MaxResponseHeaderBytes: 64 << 10,
		DialTLSContext: func(ctx context.Context, _, target string) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(ctx, readTimeout)
			defer cancel()
			name, _, _ := net.SplitHostPort(target)
			node := index.Node(name)
			if node == nil {
				return nil, fmt.Errorf("node %s was deleted", name)
			}
			config, err := apiServer.kubeletTLS(node)
			if err != nil {
				return nil, err
			}
			stream, err := router.Dial(ctx, "metrics API", target)
			if err != nil {
				return nil, err
			}
			conn := tls.Client(streamConn{stream}, config)
			if err := conn.HandshakeContext(ctx); err != nil {
				_ = stream.Close()
				return nil, err
			}
			return conn, nil
		},
	}}
}

// read returns the node's usage, with CPU rates since before, which is nil if nobody has asked lately.
func (k kubelets) read(ctx context.Context, node *routes.Node, before usage) (usage, error) {
	text, err := k.get(ctx, node, "/metrics/resource")
	if err != nil {
		return nil, err
	}
	now, err := parseCounters(text)
	if err != nil {
		return nil, err
	}
	now.rateSince(before)
	if before != nil {
		return now, nil
	}
	// The summary has the kubelet's own rates, so a first answer need not wait for a
	// second sample. It is not compressed, and so too heavy to read every time.
	if text, err = k.get(ctx, node, "/stats/summary?only_cpu_and_memory=true"); err != nil {
		return nil, err
	}
	return now, now.rateFromSummary(text)
}

func (k kubelets) get(ctx context.Context, node *routes.Node, path string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+net.JoinHostPort(node.Name, strconv.Itoa(int(node.KubeletPort)))+path, nil)
	if err != nil {
		return nil, err
	}
	response, err := k.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("its kubelet answers %s with status %d", path, response.StatusCode)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer+1))
	if len(body) > maxAnswer {
		return nil, fmt.Errorf("its kubelet answers %s with more than %d MiB", path, maxAnswer>>20)
	}
	return body, err
}

// streamConn has no deadlines: its users end a call by closing it.
type streamConn struct{ io.ReadWriteCloser }

func (streamConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (streamConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (streamConn) SetDeadline(time.Time) error      { return nil }
func (streamConn) SetReadDeadline(time.Time) error  { return nil }
func (streamConn) SetWriteDeadline(time.Time) error { return nil }
