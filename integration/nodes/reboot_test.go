//go:build linux

package nodes_test

import (
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func TestClusterComesBackUnderAWebhookOnEverything(t *testing.T) {
	l := lab.New(t)
	host, edge := l.Host(t, "server"), nodeHost(t, l, "edge")
	edge.CutOff(t)
	c := newCluster(t, l, host.StartServer(t, "--disable-agent", "--egress-selector-mode=cluster"))
	agent := edge.StartAgent(t, c.Server)
	c.waitNode(t, "edge", takesPods)
	files := c.newExtensionTLS(t)
	// After a reboot a pod gets a new token and a new address, and both are writes that the
	// webhook would have to admit. In any Kubernetes, such a webhook must do without them.
	c.Apply(t, extensionPod("guard", "nodeName: edge, hostNetwork: true, automountServiceAccountToken: false,")+
		extensionPod("hook", "nodeName: edge,")+podOn("edge", "before"))
	c.waitPod(t, "guard")
	c.waitPod(t, "hook")
	const everything = `rules: [{operations: ["*"], apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"]}]`

	checkWorks := func(t *testing.T, webhook, pod string) {
		c.checkAdmission(t, webhook, webhook)
		c.Apply(t, deploymentManifest(pod, 1, podSpec("", "")))
		c.checkAPIFromPod(t, c.waitPod(t, pod).Name)
		c.checkAPIFromPod(t, "before")
		c.waitExec(t, "before", "10.43.0.1\n", "nslookup -type=a kubernetes.default.svc.cluster.local")
	}
	t.Run("postern restarts on every host", func(t *testing.T) {
		c.Apply(t, files.webhook("hook", everything))
		c.checkAdmission(t, "hook", "hook")
		agent.Stop(t)
		c.Restart(t)
		agent.Restart(t)
		checkWorks(t, "hook", "after-restart")
		c.Kubectl(t, "delete", "validatingwebhookconfiguration", "hook").OK(t)
	})
	t.Run("every host loses power", func(t *testing.T) {
		c.Apply(t, files.webhook("guard", everything))
		c.checkAdmission(t, "guard", "guard")
		host.PowerOff()
		edge.Reboot(t)
		host.Reboot(t)
		agent.Restart(t)
		c.Restart(t)
		c.api = c.Client(t)
		checkWorks(t, "guard", "after-reboot")
	})
}
