//go:build linux

// Package rotation changes tokens and keys on three servers, under writes and dials, and kills servers meanwhile.
package rotation

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/snapshot"
	"github.com/postern-project/postern/integration/lab"
)

var bare = []string{"--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--disable=coredns", "--debug=false", "--egress-selector-mode=pod"}

func TestMain(m *testing.M) { lab.Main(m, lab.Release) }

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func with(args []string, more ...string) []string { return slices.Concat(args, more) }

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}

func dirOf(s *lab.Server) datadir.Dir { return datadir.Dir(s.Host.DataDir) }

func postern[T any](t *testing.T, s *lab.Server, args ...string) (out T) {
	t.Helper()
	must(t, json.Unmarshal([]byte(s.Host.Postern(t, with(args, "-o", "json")...).OK(t)), &out))
	return out
}

// snapshotsSaved gives two snapshots of one second different names.
var snapshotsSaved atomic.Int64

// save returns the path of a new snapshot.
func save(t *testing.T, s *lab.Server) string {
	t.Helper()
	return strings.TrimPrefix(postern[[]snapshot.File](t, s, "etcd-snapshot", "save", fmt.Sprint("--name=test", snapshotsSaved.Add(1)))[0].Location, "file://")
}

// A cluster is three servers that encrypt their Secrets, and a pod behind the tunnel of one agent.
// Servers and agent keep the tokens of their first start on their command lines.
type cluster struct {
	lab     *lab.Lab
	servers []*lab.Server
	agent   *lab.Agent
	hosts   int // that newHost has made
	*load
}

func startCluster(t *testing.T) *cluster {
	l := lab.New(t)
	args := with(bare, "--secrets-encryption", "--agent-token=lab-agent-token")
	first := l.Host(t, "one").StartServer(t, args...)
	c := &cluster{lab: l, servers: []*lab.Server{first}}
	for _, name := range []string{"two", "three"} {
		c.servers = append(c.servers, l.Host(t, name).JoinServer(t, first, args...))
	}
	edge := l.Host(t, "edge")
	edge.CutOff(t)
	c.agent = edge.StartAgent(t, first, "--disable-kubelet")
	c.agent.WaitReady(t)
	first.StandInNode(t, edge)
	pod := first.StandInPod(t, edge, podName)
	c.load = startLoad(t, c.servers, net.JoinHostPort(pod.Status.PodIP, fmt.Sprint(lab.PodPort)))
	return c
}

// restoreOnABareHost ends the cluster, and rebuilds it from a snapshot and the server token alone.
func (c *cluster) restoreOnABareHost(t *testing.T) {
	acknowledged := c.stop(t)
	last := c.servers[len(c.servers)-1]
	saved, token := read(t, save(t, last)), read(t, dirOf(last).TokenFile())
	for _, s := range c.servers {
		s.Host.PowerOff()
	}
	host := c.lab.Host(t, "bare")
	tokenFile := "--token-file=" + host.WriteFile(t, "token", token)
	restored := host.StartServer(t, with(bare, tokenFile, "--cluster-reset", "--cluster-reset-restore-path="+host.WriteFile(t, "snapshot", saved))...)
	if code := restored.Wait(t); code != 0 {
		t.Fatalf("the restore exited with status %d:\n%s", code, restored.Log())
	}
	// With the token that the cluster began with, as a config file from before the rotations has it.
	restored = host.StartServer(t, bare...)
	must(t, holds(t.Context(), restored.Client(t), acknowledged))
	if now := read(t, dirOf(restored).TokenFile()); now != token {
		t.Error("the restored server has another token")
	}
}
