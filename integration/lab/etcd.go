//go:build linux

package lab

import (
	"context"
	"net"
	"path/filepath"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// EtcdConfig reaches the etcd member of the host's server, with the certificates that it has now.
func (h *Host) EtcdConfig(t T) clientv3.Config {
	t.Helper()
	dir := filepath.Join(h.DataDir, "server", "tls", "etcd")
	tlsConfig, err := transport.TLSInfo{TrustedCAFile: dir + "/server-ca.crt", CertFile: dir + "/client.crt", KeyFile: dir + "/client.key"}.ClientConfig()
	must(t, "reading etcd's certificates", err)
	dial := func(ctx context.Context, address string) (net.Conn, error) { return h.DialContext(ctx, "tcp", address) }
	return clientv3.Config{Endpoints: []string{"https://127.0.0.1:2379"}, TLS: tlsConfig, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)}}
}

// Etcd returns a client with [Host.EtcdConfig].
func (h *Host) Etcd(t T) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(h.EtcdConfig(t))
	must(t, "connecting to etcd", err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}
