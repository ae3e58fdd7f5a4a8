//go:build linux

package nodes_test

import (
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func TestClusterComesBackUnderAWebhookOnEverything(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host, edge := l.Host(t, "server"), nodeHost(t, l, "edge")
	edge.CutOff(t)
	c := newCluster(t, l, host.StartServer(t, "--disable-agent", "--egress-selector-mode=cluster"))
	agent := edge.StartAgent(t, c.Server)
	c.waitNode(t, "edge", takesPods)
	files := c.newExtensionTLS(t)
	c.Apply(t, podOn("edge", "before"))
	c.waitPod(t, "before")
	// The next pod gets a high address, and so surely another one after the reboot.
	edge.WriteFile(t, "/run/postern/node/leases/postern/last_reserved_ip.0", "10.42.0.100")
	c.Apply(t, extensionPod("hook", "nodeName: edge,")+
		extensionPod("guard", "nodeName: edge, hostNetwork: true, automountServiceAccountToken: false,"))
	hook := c.waitPod(t, "hook")
	c.waitPod(t, "guard")
	on := func(resources string) string {
		return `rules: [{operations: ["*"], apiGroups: ["*"], apiVersions: ["*"], resources: ["` + resources + `"]}]`
	}
	checkWorks := func(t *testing.T, app string) {
		c.checkAdmission(t, "hook", "")
		c.Apply(t, deploymentManifest(app, 1, podSpec("", "")))
		c.checkAPIFromPod(t, c.waitPod(t, app).Name)
		c.checkAPIFromPod(t, "before")
		c.waitExec(t, "before", "10.43.0.1\n", "nslookup -type=a kubernetes.default.svc.cluster.local")
	}

	t.Run("postern restarts on every host", func(t *testing.T) {
		c.Apply(t, files.webhook("hook", on("*/*")))
		c.checkAdmission(t, "hook", "hook")
		agent.Stop(t)
		c.Restart(t)
		agent.Restart(t)
		checkWorks(t, "after-restart")
	})
	t.Run("every host loses power", func(t *testing.T) {
		// A pod's new token and new address are writes to subresources. In any
		// Kubernetes, a webhook that covers those too must do without both.
		c.Apply(t, files.webhook("hook", on("*"))+files.webhook("guard", on("*/*")))
		host.PowerOff()
		edge.Reboot(t)
		host.Reboot(t)
		agent.Restart(t)
		c.Restart(t)
		c.api = c.Client(t)
		checkWorks(t, "after-reboot")
		if now := c.waitPod(t, "hook"); now.Status.PodIP == hook.Status.PodIP {
			t.Errorf("the webhook's pod still has %s, so its stale EndpointSlice was not put to the test", now.Status.PodIP)
		}
	})
}
