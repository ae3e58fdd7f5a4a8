//go:build linux

package policy

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"

	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// The server starts with faulty policies, and is used further once they are mended.
func TestServerWithFaultyPoliciesAtStart(t *testing.T) {
	t.Parallel()
	c := startCluster(t, map[string]string{
		configFile:                  "policies:\n  absent: {}\n",
		pluginsDir + "/broken.wasm": "not a module",
		pluginsDir + "/stuck.wasm":  string(w.Module{Initialize: w.Spin}.Binary()),
	})
	t.Run("TheAPIServerRunsAndOnFailureApplies", func(t *testing.T) {
		c.Kubectl(t, "create", "configmap", "written").OK(t)
		c.get(t, "/readyz")
		c.Kubectl(t, "get", "--raw", "/api/v1/namespaces/default/pods/web:8080/proxy/").Fails(t, "503", "policy absent failed", "absent.wasm is missing")

		c.configure(t, "policies:\n  absent: {on-failure: pass}\n")
		must(t, refused(c.route(openPort), "503", "policy broken failed", "not a WASM module"))
		must(t, os.Remove(c.file("broken.wasm")))
		lab.Eventually(t, "the next fault", func() error { return refused(c.route(openPort), "503", "policy stuck failed", "does not start") })
		c.install(t, "stuck", w.Module{}.Binary())
		c.WaitKubectl(t, "web", "get", "--raw", "/api/v1/namespaces/default/pods/web:8080/proxy/")
	})
	t.Run("ASiteIsReachedThroughItsGateways", func(t *testing.T) {
		c.reset(t)
		siteIsReached(t, c)
	})
	// Last, since it leaves a policy installed and policy-keys set.
	t.Run("TheTutorialEndsInASignedPolicyThatDenies", func(t *testing.T) {
		c.reset(t)
		followTutorial(t, c)
	})
}

const siteLabel = "node-restriction.kubernetes.io/site"

func siteIsReached(t *testing.T, c *cluster) {
	// It answers with the address that it was dialled from.
	device := c.lab.Host(t, "device")
	for _, ip := range []string{"192.168.50.7", "192.168.51.7"} {
		device.AddAddress(t, ip)
	}
	for _, port := range []string{":80", ":81"} {
		device.Serve(t, port, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ip, _, _ := net.SplitHostPort(r.RemoteAddr)
			_, _ = io.WriteString(w, ip)
		}))
	}
	join := func(name, site string, args ...string) *lab.Agent {
		host := c.lab.Host(t, name)
		host.CutOff(t)
		host.AddRoute(t, "192.168.50.0/23", device)
		host.WriteFile(t, "/etc/hosts", "192.168.50.7 camera.lab.example\n192.168.51.7 vault.lab.example\n")
		agent := host.StartAgent(t, c.Server, append(args, "--disable-kubelet")...)
		agent.WaitReady(t)
		c.StandInNode(t, host, func(n *corev1.Node) { n.Labels = map[string]string{siteLabel: site} })
		return agent
	}
	const allow = "--egress-allow=192.168.50.0/24:80"
	join("unwilling", "lab")
	join("elsewhere", "plant", allow)
	c.Kubectl(t, "label", "node", "elsewhere", siteLabel+"=lab", "--overwrite", "--as=system:node:elsewhere", "--as-group=system:nodes").Fails(t, "not allowed to modify labels")

	camera := c.to("192.168.50.7:80")
	must(t, refused(camera, "502"))
	c.install(t, "site-gateway", read(t, modulePath(t, "site-gateway")))
	const settings = "policies:\n  site-gateway:\n    settings:\n      sites:\n        - name: lab\n          networks: 192.168.50.0/24\n          hosts: '*.lab.example'\n"
	c.configure(t, settings)
	lab.Eventually(t, "the only gateway to refuse", func() error { return refused(camera, "403", "unwilling") })

	first, second := join("first", "lab", allow), join("second", "lab", allow)
	seen := map[string]bool{}
	lab.Eventually(t, "both gateways to be used", func() error {
		ip, err := camera.Get()
		if seen[ip] = true; err != nil || !seen[first.Host.IP.String()] || !seen[second.Host.IP.String()] {
			return fmt.Errorf("saw %v (%v)", seen, err) //nolint:errorlint // it may be nil
		}
		return nil
	})
	if delete(seen, ""); len(seen) != 2 {
		t.Errorf("the device was dialled from %v", seen)
	}
	must(t, refused(c.to("192.168.50.7:81"), "403"))
	must(t, refused(c.to("vault.lab.example:80"), "403"))

	first.Stop(t)
	for _, route := range []traffic.Route{camera, camera, camera, c.to("camera.lab.example:80")} {
		if ip, err := route.Get(); err != nil || ip != second.Host.IP.String() {
			t.Errorf("%s was dialled from %q: %v", route.Target, ip, err)
		}
	}

	c.Host.AddRoute(t, "192.168.50.0/24", device)
	c.configure(t, settings+"          selector: "+siteLabel+"=nowhere\n          fallback: true\n")
	if ip, err := camera.Get(); err != nil || ip != c.Host.IP.String() {
		t.Errorf("the fallback dialled from %q: %v", ip, err)
	}
}
