package agent

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/postern-project/postern/host/agent/internal/offlineapi"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/failover"
	"github.com/postern-project/postern/host/internal/kubeapi"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/supervisor"
)

// The node's local address for the API has the first free port of these. The first is k3s's.
const (
	firstLocalPort = 6444
	lastLocalPort  = 6463
)

func listenLocally() (listener net.Listener, err error) {
	for port := firstLocalPort; port <= lastLocalPort; port++ {
		if listener, err = net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port)); err == nil {
			return listener, nil
		}
	}
	return net.Listen("tcp", "127.0.0.1:0")
}

func (n *Node) access(purpose join.Purpose, address net.Addr) kubeapi.Access {
	return kubeapi.Access{Address: address.String(), CAFile: n.dir.serverCA(), CertFile: n.dir.cert(purpose), KeyFile: n.dir.key(purpose)}
}

func (n *Node) writeKubeconfigs(cfg *config.Config, address net.Addr) error {
	access, err := n.programAccess(cfg, address)
	if err != nil {
		return err
	}
	if err := access[offlineapi.Kubelet].Write(n.Files().KubeletKubeconfig); err != nil {
		return err
	}
	return access[offlineapi.KubeProxy].Write(n.Files().KubeProxyKubeconfig)
}

func (n *Node) balancer() *failover.Balancer {
	roots := func() *x509.CertPool {
		pool := x509.NewCertPool()
		pool.AppendCertsFromPEM(n.identity.Load().ca)
		return pool
	}
	prober := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return supervisor.DialTCP(ctx, address)
		},
		TLSClientConfig: pki.LocalTLS(roots, func() (*tls.Certificate, error) {
			pair, err := tls.LoadX509KeyPair(n.dir.cert(join.ForKubeletClient), n.dir.key(join.ForKubeletClient))
			return &pair, err
		}),
		IdleConnTimeout: time.Minute,
	}}
	return failover.New(failover.Options{
		Servers: n.apiServers, Dial: supervisor.DialTCP, ProbeEvery: 5 * time.Second, Log: n.log,
		Probe: func(ctx context.Context, address string) error { return probe(ctx, prober, address) },
	})
}

func probe(ctx context.Context, client *http.Client, address string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+address+"/readyz", nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, io.LimitReader(response.Body, 64<<10))
	if response.StatusCode != http.StatusOK {
		// The connection may hold a certificate that has since been renewed.
		client.CloseIdleConnections()
		return fmt.Errorf("its /readyz answers %s", response.Status)
	}
	return nil
}
