package datastore

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/pki"
)

const (
	// probeTimeout bounds a question that a member answers by itself.
	probeTimeout = 3 * time.Second
	// requestTimeout bounds one that needs a quorum, and perhaps an election first.
	requestTimeout = 7 * time.Second
	slowRequest    = 30 * time.Second
	retryEvery     = 250 * time.Millisecond
	warnEvery      = 10 * time.Second
)

// newClient does not connect. Its errors are reported by the callers, with their context.
func newClient(endpoints []string, tlsConfig *tls.Config) (*clientv3.Client, error) {
	reconnect := grpcbackoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 50*time.Millisecond, time.Second
	return clientv3.New(clientv3.Config{
		Endpoints:            endpoints,
		TLS:                  tlsConfig,
		Logger:               zap.NewNop(),
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 10 * time.Second,
		DialOptions: []grpc.DialOption{
			grpc.WithNoProxy(),
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: requestTimeout}),
		},
	})
}

func leafTLS(leaf *pki.Leaf) *tls.Config {
	return pki.LocalTLS(leaf.CA.Pool, func() (*tls.Certificate, error) { return leaf.Certificate(), nil })
}

func externalClient(cfg *config.Config) (*clientv3.Client, error) {
	var tlsConfig *tls.Config
	if strings.HasPrefix(cfg.DatastoreEndpoint[0], "https://") {
		var err error
		files := transport.TLSInfo{TrustedCAFile: cfg.DatastoreCAFile, CertFile: cfg.DatastoreCertFile, KeyFile: cfg.DatastoreKeyFile}
		if tlsConfig, err = files.ClientConfig(); err != nil {
			return nil, fmt.Errorf("check datastore-cafile, datastore-certfile and datastore-keyfile: %w", err)
		}
	}
	return newClient(cfg.DatastoreEndpoint, tlsConfig)
}

// read makes one linearizable read. Unlike the client's own, it fails at once, and with the cause, when there is no connection.
func read(ctx context.Context, client *clientv3.Client) error {
	_, err := pb.NewKVClient(client.ActiveConnection()).Range(ctx, &pb.RangeRequest{Key: []byte(generationKey), CountOnly: true})
	return err
}

const waitingForExternal = "Waiting for the etcd at datastore-endpoint"

func awaitExternal(ctx context.Context, client *clientv3.Client, log *slog.Logger) error {
	return waitFor(ctx, log, waitingForExternal, func(ctx context.Context) error { return judgeExternal(read(ctx, client)) })
}

// judgeExternal makes final only a refusal of the certificates that time cannot mend. gRPC passes TLS's errors on as text.
func judgeExternal(err error) error {
	text := status.Convert(err).Message()
	has := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
	}
	switch {
	case has("expired or is not yet valid", "tls: expired certificate"):
		return fmt.Errorf("%s; check the clocks of both hosts, and renew the certificate if it has expired", text)
	case status.Code(err) == codes.PermissionDenied,
		has("tls: failed to verify", "tls: bad certificate", "tls: certificate required", "tls: unknown certificate", "tls: revoked", "tls: handshake failure", "tls: first record"):
		return backoff.Permanent(fmt.Errorf("datastore-endpoint: %s; check datastore-cafile, datastore-certfile and datastore-keyfile", text))
	}
	return err
}

// waitFor repeats attempt, each time with a deadline, until it succeeds or returns
// a backoff.Permanent error. While it waits it says so, with the latest cause.
func waitFor(ctx context.Context, log *slog.Logger, waiting string, attempt func(context.Context) error) error {
	var last error
	err := retry.Do(ctx, retry.Policy{Pause: retryEvery, Log: log, Warning: waiting, Quiet: probeTimeout}, func() error {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		last = attempt(ctx)
		return last
	})
	if !errors.Is(last, err) {
		return fmt.Errorf("%w (%w)", err, last) // ctx ended
	}
	return err
}

// unlessTransient marks as permanent every error but those of a cluster that is electing, cut off or being repaired.
func unlessTransient(err error) error {
	answer, fromServer := status.FromError(err)
	code := answer.Code()
	if etcdErr, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		code, fromServer = etcdErr.Code(), true
	}
	// Unknown is how a proposal that was dropped during a change of leader arrives, and Internal a broken stream.
	passing := []codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.ResourceExhausted, codes.Canceled, codes.Aborted, codes.Unknown, codes.Internal}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) || fromServer && slices.Contains(passing, code) {
		return err
	}
	return backoff.Permanent(err)
}
