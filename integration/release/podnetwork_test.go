//go:build linux

package release

import (
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

// The nodes have no container runtime, and so run the pod network alone.
func TestThePodNetworkAcrossReleases(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	old, current := onRelease(l.NodeHost(t, "old")), l.NodeHost(t, "new")
	server := l.Host(t, "server").StartServer(t, bare...)
	start := func(h *lab.Host) *lab.Agent {
		return h.StartAgent(t, server, "--container-runtime-endpoint=/run/none.sock")
	}
	agent := start(old)
	start(current)
	for _, h := range []*lab.Host{old, current} {
		server.StandInNode(t, h)
	}
	reaches := func(protocol string) {
		t.Helper()
		agent.WaitLog(t, "The pod network is up")
		lab.Eventually(t, "a route of protocol "+protocol, func() error {
			return old.Run(t, "sh", "-c", "ip route show proto "+protocol+" | grep "+current.PodCIDR()).Err()
		})
		lab.Eventually(t, "an answer over vxlan", func() error { return current.Postern(t, "ping", old.Name, "--count=1").Err() })
	}
	reaches("80")

	agent.Stop(t)
	old.Build = lab.Postern
	agent = start(old)
	reaches("113")
	if left := old.Run(t, "ip", "route", "show", "proto", "80").OK(t); left != "" {
		t.Errorf("the upgrade left %s", left)
	}
	agent.Stop(t)
	agent = start(onRelease(old))
	reaches("80")

	server.Stop(t)
	server.Restart(t, "--flannel-backend=wireguard-native")
	server.WaitLog(t, "too old for wireguard-native", "node=old")
	agent.Stop(t)
	agent = start(old)
	agent.WaitLog(t, "too old for flannel-backend wireguard-native; upgrade postern on old")
	if agent.Wait(t) == 0 {
		t.Error("the agent that was refused exits with 0")
	}
}
