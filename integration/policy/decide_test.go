//go:build linux

package policy

import (
	"fmt"
	"net"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"

	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
	"github.com/postern-project/postern/sdk"
)

func TestModulesRankLimitAndClose(t *testing.T) {
	t.Parallel()
	c := startCluster(t, nil)
	t.Run("APreferredSiteIsTriedFirst", func(t *testing.T) {
		hq := c.lab.Host(t, "hq")
		agent := hq.StartAgent(t, c.Server, "--disable-kubelet")
		agent.WaitReady(t)
		c.StandInNode(t, hq, func(n *corev1.Node) { n.Labels[siteLabel] = "head-office" })
		ip := c.StandInService(t, "hook", 80, lab.PodPort, c.StandInPod(t, c.edge, "far"), c.StandInPod(t, hq, "near")).Spec.ClusterIP
		service := c.to(net.JoinHostPort(ip, "80"))
		reaches := func(pod string) func() error {
			return func() error {
				page, err := service.Get()
				if err == nil && page != pod {
					return fmt.Errorf("it reached %s", page)
				}
				return err
			}
		}
		lab.Eventually(t, "the far pod", reaches("far"))
		lab.Eventually(t, "the near pod", reaches("near"))

		c.install(t, "prefer-site", read(t, modulePath(t, "prefer-site")))
		c.configure(t, "policies: {prefer-site: {settings: {sites: [head-office]}}}")
		for range 30 {
			must(t, reaches("near")())
		}
		agent.Stop(t)
		must(t, reaches("far")())
	})
	t.Run("ARateIsLimited", func(t *testing.T) {
		c.reset(t)
		c.install(t, "rate-limit", read(t, modulePath(t, "rate-limit")))
		c.configure(t, "policies: {rate-limit: {settings: {per-minute: 2}}}")
		must(t, c.route(openPort).Try())
		must(t, c.route(guardedPort).Try())
		lab.Eventually(t, "the limit", func() error {
			return refused(c.route(openPort), "403", "policy rate-limit denied", "2 per 1m0s for namespace default")
		})
	})
	t.Run("ABanClosesOpenConnectionsOnlyIfToldTo", func(t *testing.T) {
		c.reset(t)
		kept, err := c.route(openPort).Open(traffic.Echo)
		must(t, err)
		defer kept.Close()
		banned, err := c.route(guardedPort).Open(traffic.Echo)
		must(t, err)
		defer banned.Close()
		c.install(t, "ban", w.AnsweringPort(guardedPort, sdk.Deny("stolen")).Binary())
		must(t, refused(c.route(guardedPort), "403"))
		must(t, traffic.Ping(banned, []byte("still open")))

		c.configure(t, "policies: {ban: {existing: close}}")
		c.WaitLog(t, "Closed an open connection", ":"+strconv.Itoa(guardedPort), "policy ban: stolen")
		if traffic.Ping(banned, []byte("closed")) == nil {
			t.Error("the banned connection still carries bytes")
		}
		must(t, traffic.Ping(kept, []byte("still open")))
	})
}
