//go:build linux

package nodes_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func TestShopsThatShareAnAddressNeedNoSetting(t *testing.T) {
	t.Parallel()
	const shared = "192.168.1.10"
	shops := []string{"east", "west"}
	l := lab.New(t)
	host := l.Host(t, "server")
	c := newCluster(t, l, host.StartServer(t, "--disable-agent", "--disable=coredns", "--egress-selector-mode=pod"))
	for _, shop := range shops {
		h := nodeHost(t, l, shop)
		h.AddAddress(t, shared)
		h.CutOff(t, host)
		h.StartAgent(t, c.Server, "--node-ip="+shared)
	}
	for _, shop := range shops {
		c.waitNode(t, shop, takesPods)
	}
	tls := c.newExtensionTLS(t)
	const onHost = "hostNetwork: true, nodeName: "
	c.Apply(t, podOn("east", "in-east")+podOn("west", "in-west")+
		podManifest("host-east", podSpec(onHost+"east,", `args: ["-listen=:8081"], ports: [{containerPort: 8081}],`))+
		podManifest("hook", podSpec(onHost+"west, volumes: [{name: tls, secret: {secretName: hook}}],",
			`args: [-tls-dir=/tls, "-listen=:8082"], ports: [{containerPort: 8082}, {containerPort: 8443}], volumeMounts: [{name: tls, mountPath: /tls}],`))+
		serviceManifest("hook", "ports: [{port: 443, targetPort: 8443}]")+tls.webhook("hook", configMapsLabelled("hook")))

	for _, shop := range shops {
		pod := "in-" + shop
		c.waitPod(t, pod)
		t.Run(shop, func(t *testing.T) {
			c.WaitKubectl(t, pod+" is up", "logs", pod)
			c.waitExec(t, pod, pod, "echo $POD_NAME")
			forward := c.Host.Start(t, c.KubectlArgs(t, "port-forward", "pod/"+pod, ":8080")...)
			defer forward.Kill(t)
			waitGet(t, c.Host, "http://"+regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(forward.WaitLog(t, "Forwarding from 127.0.0.1")), pod)
			c.WaitKubectl(t, `"nodeName":"`+shop+`"`, "get", "--raw", "/api/v1/nodes/"+shop+"/proxy/pods")
			c.WaitKubectl(t, pod, "get", "--raw", "/api/v1/namespaces/default/pods/"+pod+":8080/proxy/")
		})
	}
	t.Run("pods on the host network", func(t *testing.T) {
		c.waitPod(t, "host-east")
		c.waitPod(t, "hook")
		c.checkAdmission(t, "hook", "hook")
		c.WaitKubectl(t, "host-east", "get", "--raw", "/api/v1/nodes/east:8081/proxy/")
		c.Kubectl(t, "get", "--raw", "/api/v1/nodes/west:8081/proxy/").Fails(t, "agent west refused")
		c.WaitKubectl(t, "host-east", "get", "--raw", "/api/v1/namespaces/default/pods/host-east:8081/proxy/")
		c.WaitKubectl(t, "hook", "get", "--raw", "/api/v1/namespaces/default/pods/hook:8082/proxy/")
	})
	t.Run("status reports the address as no fault", func(t *testing.T) {
		if status := c.Host.Postern(t, "status").Output(); !strings.Contains(status, "east, west; the API server tells their kubelets apart") {
			t.Error(status)
		}
	})
}
