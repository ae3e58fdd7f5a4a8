//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

// swarmVariable makes this program a swarm of agents, and holds their token.
const swarmVariable = "BENCH_SWARM_TOKEN"

// swarm joins count nodes, and holds a tunnel for each, with the agent's own code, until it is killed.
func swarm(serverURL, tokenText, count string) error {
	n, err := strconv.Atoi(count)
	if err != nil {
		return err
	}
	ctx := context.Background()
	joinToken, err := token.Parse(tokenText)
	if err != nil {
		return err
	}
	client, err := join.Learn(ctx, serverURL, joinToken)
	if err != nil {
		return err
	}
	var joining errgroup.Group
	var running sync.WaitGroup
	joining.SetLimit(16)
	for i := range n {
		joining.Go(func() error {
			config, err := enrol(ctx, client, fmt.Sprint("node-", i))
			if err != nil {
				return err
			}
			agent := tunnel.NewClient(tunnel.ClientOptions{
				Seeds: []string{client.Address},
				TLS:   func() *tls.Config { return config },
				Dial:  func(context.Context, tunnel.Target) (net.Conn, error) { return nil, tunnel.ErrRefused },
				Log:   slog.New(slog.DiscardHandler),
			})
			running.Go(func() { agent.Run(ctx) })
			return nil
		})
	}
	if err := joining.Wait(); err != nil {
		return err
	}
	running.Wait()
	return nil
}

func enrol(ctx context.Context, client *join.Client, name string) (*tls.Config, error) {
	key, _, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	grant, err := client.Join(ctx, join.Request{
		Node: nodeinfo.Description{Name: name, TunnelOnly: true}, Password: token.NewPassword(),
		Keys: map[join.Purpose][]byte{join.ForAgent: public},
	})
	if err != nil {
		return nil, err
	}
	leaf, err := pki.ParseCert([]byte(grant.Certificates[join.ForAgent]))
	if err != nil {
		return nil, err
	}
	return join.TLSConfig(client.CA, &tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key}), nil
}
