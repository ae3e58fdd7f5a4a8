//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/errgroup"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/nodeinfo"
	peerlist "github.com/postern-project/postern/host/peers"
	"github.com/postern-project/postern/host/token"
)

const (
	// swarmVariable makes this program a swarm of agents, and holds their token.
	swarmVariable = "BENCH_SWARM_TOKEN"
	// swarmAddress serves a swarmState.
	swarmAddress = "127.0.0.1:9091"
	// atOnce is how many agents join, or renew, at one time.
	atOnce = 16
)

// swarmState is how far the agents have come.
type swarmState struct {
	Renewed int
	// Peers counts the agents that hold each version of the list of peers.
	Peers map[string]int
}

type agentSwarm struct {
	mu    sync.Mutex
	state swarmState
}

func describeNode(i int) nodeinfo.Description {
	return nodeinfo.Description{Name: fmt.Sprint("node-", i), InternalIPs: []netip.Addr{netip.AddrFrom4([4]byte{172, 16, byte(i / 250), byte(1 + i%250)})}}
}

// swarm runs count agents until it is killed. Each joins, holds its tunnel and follows its
// peers. Once all have joined, each renews its certificates.
func swarm(serverURL, tokenText, count string) error {
	n, countErr := strconv.Atoi(count)
	joinToken, tokenErr := token.Parse(tokenText)
	seed, seedErr := join.Address(serverURL)
	cfg, configErr := config.Parse(config.RoleAgent, "--server", serverURL, "--token", tokenText)
	if err := errors.Join(countErr, tokenErr, seedErr, configErr); err != nil {
		return err
	}
	ctx, s := context.Background(), &agentSwarm{state: swarmState{Peers: map[string]int{}}}
	served := make(chan error, 1)
	go func() { served <- http.ListenAndServe(swarmAddress, s) }()

	nodes := make([]*agent.Node, n)
	err := forEach(n, func(i int) (err error) {
		// /run is in memory, so that their files do not wait for the disk that etcd uses.
		dir := datadir.Dir(fmt.Sprint("/run/swarm/", i))
		if err := os.MkdirAll(dir.Agent(), 0o700); err != nil {
			return err
		}
		if nodes[i], err = agent.NewNode(agent.Options{Seed: seed, Token: joinToken}, dir, describeNode(i), slog.New(slog.DiscardHandler)); err != nil {
			return err
		}
		if err := nodes[i].Start(ctx); err != nil {
			return err
		}
		link := agent.NewLink(cfg, nodes[i])
		link.Prepare()
		go link.Run(ctx)
		go nodes[i].Maintain(ctx)
		go s.followPeers(ctx, nodes[i])
		return nil
	})
	if err != nil {
		return err
	}
	err = forEach(n, func(i int) error {
		_, err := backoff.Retry(ctx, func() ([]string, error) { return nodes[i].Rotate(ctx) }, backoff.WithMaxTries(5))
		s.mu.Lock()
		defer s.mu.Unlock()
		if err == nil {
			s.state.Renewed++
		}
		return err
	})
	if err != nil {
		return err
	}
	return <-served
}

func forEach(n int, do func(int) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(atOnce)
	for i := 0; i < n && failed.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

func (s *agentSwarm) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = json.NewEncoder(w).Encode(s.state)
}

// followPeers polls at the pace of the pod network. It keeps only the version,
// since one process cannot hold thousands of copies of the list.
func (s *agentSwarm) followPeers(ctx context.Context, node *agent.Node) {
	for have := ""; ; {
		pace := &backoff.ExponentialBackOff{InitialInterval: time.Second, MaxInterval: 3 * time.Second, Multiplier: 2, RandomizationFactor: 0.25}
		next, _ := backoff.Retry(ctx, func() (string, error) { return pollPeers(ctx, node, have) }, backoff.WithBackOff(pace), backoff.WithMaxElapsedTime(0))
		if next == have {
			continue
		}
		s.mu.Lock()
		s.state.Peers[have]--
		s.state.Peers[next]++
		maps.DeleteFunc(s.state.Peers, func(_ string, agents int) bool { return agents <= 0 })
		s.mu.Unlock()
		have = next
		time.Sleep(200 * time.Millisecond)
	}
}

func pollPeers(ctx context.Context, node *agent.Node, have string) (version string, err error) {
	response, err := node.Get(ctx, peerlist.Path+"?since="+have)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNoContent {
		return have, nil
	}
	// The answer starts with {"version":.
	decoder := json.NewDecoder(response.Body)
	_, braceErr := decoder.Token()
	_, keyErr := decoder.Token()
	versionErr := decoder.Decode(&version)
	_, err = io.Copy(io.Discard, response.Body)
	return version, errors.Join(braceErr, keyErr, versionErr, err)
}
