//go:build linux

package rotation

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/snapshot"
	"github.com/postern-project/postern/integration/lab"
)

var serverToken = rotation{
	name:   "server-token",
	args:   []string{"token", "rotate"},
	steps:  []string{"Asking every server for a key", "Sealed the cluster's keys", "Compacting and defragmenting"},
	killAt: "Sealed the cluster's keys",
	before: func(t *testing.T, c *cluster) func() {
		first := c.servers[0]
		old, older := c.sharedToken(t, datadir.Dir.TokenFile), save(t, first)
		oldSeal, err := snapshot.SealedIdentity(older)
		must(t, err)
		// Base64 of the ciphertext, short enough to lie in one page.
		oldSeal = oldSeal[len(oldSeal)/2:][:64]
		if !strings.Contains(read(t, older), string(oldSeal)) {
			t.Fatal("the search does not find a seal that is there")
		}
		return func() {
			now := c.wantReplaced(t, old, datadir.Dir.TokenFile)
			for _, s := range c.servers {
				newer := save(t, s)
				if content := read(t, newer); strings.Contains(content, string(oldSeal)) || strings.Contains(content, now[strings.LastIndex(now, ":"):][1:]) {
					t.Errorf("a new snapshot of %s holds the former seal, or the new token", s.Host.Name)
				}
				s.Host.Postern(t, "etcd-snapshot", "verify", newer).OK(t)
				if _, err := os.Stat(dirOf(s).Path("server", "handover.key")); err == nil {
					t.Errorf("%s kept the key that received the token", s.Host.Name)
				}
			}
			first.Host.Postern(t, "etcd-snapshot", "verify", save(t, first), "--token="+old).Fails(t, "does not decrypt", dirOf(first).TokenFile()+" fits")
			first.Host.Postern(t, "etcd-snapshot", "verify", older).Fails(t, "does not decrypt", "former-tokens/until-")
			first.Host.Postern(t, "etcd-snapshot", "verify", older, "--token="+old).OK(t)
			first.Host.Postern(t, "token", "rotate", "--new-token="+old).Fails(t, "was replaced at")
		}
	},
}

var agentToken = rotation{
	name:  "agent-token",
	args:  []string{"token", "rotate", "--agent"},
	steps: []string{"Stored the new agent token"},
	before: func(t *testing.T, c *cluster) func() {
		old := c.sharedToken(t, datadir.Dir.AgentTokenFile)
		earlier := c.join(t, old)
		return func() {
			later := c.join(t, c.wantReplaced(t, old, datadir.Dir.AgentTokenFile))
			for node, want := range map[string]string{earlier: "is no longer valid", later: "postern token rotate --agent"} {
				if said := c.servers[0].Host.Postern(t, "node", "revoke", node).OK(t); !strings.Contains(said, want) {
					t.Errorf("revoking %s does not say %q:\n%s", node, want, said)
				}
			}
		}
	},
}

// sharedToken returns the token that every server has in that file.
func (c *cluster) sharedToken(t *testing.T, file func(datadir.Dir) string) string {
	t.Helper()
	token := read(t, file(dirOf(c.servers[0])))
	for _, s := range c.servers {
		if read(t, file(dirOf(s))) != token {
			t.Fatalf("%s differs from the first server's", file(dirOf(s)))
		}
	}
	return strings.TrimSpace(token)
}

// wantReplaced checks that no server takes old any more, and returns the new token.
func (c *cluster) wantReplaced(t *testing.T, old string, file func(datadir.Dir) string) string {
	t.Helper()
	now := c.sharedToken(t, file)
	if now == old {
		t.Fatal("the token is the same")
	}
	host := c.newHost(t)
	for _, s := range c.servers {
		agent := host.StartAgent(t, s, "--disable-kubelet", "--token="+old)
		agent.WaitLog(t, "the token is wrong")
		agent.Kill(t)
	}
	return now
}

// join returns the name of a new node that has joined with token, and has stopped again.
func (c *cluster) join(t *testing.T, token string) string {
	t.Helper()
	agent := c.newHost(t).StartAgent(t, c.servers[1], "--disable-kubelet", "--token="+token)
	agent.WaitReady(t)
	agent.Stop(t)
	return agent.Host.Name
}

func (c *cluster) newHost(t *testing.T) *lab.Host {
	c.hosts++
	return c.lab.Host(t, fmt.Sprint("node-", c.hosts))
}
