//go:build linux

package addons_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/lab"
)

const (
	apiService = "apiservice/v1beta1.metrics.k8s.io"

	// The object comes before its kind and its namespace.
	widget = `{apiVersion: lab.test/v1, kind: Widget, metadata: {name: w, namespace: widgets}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: widgets, namespace: meaningless}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.lab.test}
spec:
  group: lab.test
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]`

	// As metrics-server's own manifest has it.
	theirAPIService = `apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io, labels: {k8s-app: metrics-server}}
spec: {group: metrics.k8s.io, version: v1beta1, groupPriorityMinimum: 100, versionPriority: 100, insecureSkipTLSVerify: true,
  service: {name: metrics-server, namespace: kube-system}}`
)

func configMap(name, value string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {name: %s}, data: {v: %q}}", name, value)
}

func TestTwoServers(t *testing.T) {
	t.Parallel()
	// The other test has the API server's default routing.
	args := []string{"--disable-agent", "--disable-scheduler", "--disable-controller-manager", "--disable=coredns", "--kube-apiserver-arg=enable-aggregator-routing=true"}
	l := lab.New(t)
	a := l.Host(t, "a").StartServer(t, args...)
	get := func(t *testing.T, name, field string) string {
		t.Helper()
		return a.Kubectl(t, "get", "configmap", name, "-o", "jsonpath={"+field+"}").OK(t)
	}
	waitValue := func(t *testing.T, name, want string) {
		t.Helper()
		a.WaitKubectl(t, want, "get", "configmap", name, "-o", "jsonpath={.data.v}")
	}
	waitEvent := func(t *testing.T, reason, want string) {
		t.Helper()
		a.WaitKubectl(t, want, "-n", "kube-system", "get", "events", "--field-selector=involvedObject.kind=Manifest,reason="+reason)
	}
	a.WaitReady(t)
	writeManifest(t, a.Host, "0-broken.yaml", configMap("never", "1"), "kind: [")
	writeManifest(t, a.Host, "0-chart.yaml", "{apiVersion: helm.cattle.io/v1, kind: HelmChart, metadata: {name: traefik}}")
	writeManifest(t, a.Host, "0-refused.yaml", configMap("Not_A_Name", "1"), configMap("beside-refused", "1"))
	writeManifest(t, a.Host, "app.yaml", configMap("app", "first"), configMap("dropped", "1"), configMap("moved", "1"))
	writeManifest(t, a.Host, "extras/a.json", `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "extra"}}`)
	writeManifest(t, a.Host, "removed.yaml", configMap("removed", "1"))
	writeManifest(t, a.Host, "skipped.yml", configMap("skipped", "first"))
	writeManifest(t, a.Host, "widget.yaml", widget)

	// This server's folder is from an older image.
	hostB, longAgo := l.Host(t, "b"), time.Now().Add(-time.Hour)
	writeManifest(t, hostB, "app.yaml", configMap("app", "stale"))
	writeManifest(t, hostB, "only-b.yaml", configMap("only-b", "1"))
	must(t, os.Chtimes(manifestPath(hostB, "app.yaml"), longAgo, longAgo))
	waitValue(t, "app", "first")
	b := hostB.JoinServer(t, a, args...)

	t.Run("a bad file blocks no other, and is reported", func(t *testing.T) {
		a.WaitKubectl(t, "w", "-n", "widgets", "get", "widget", "w")
		waitValue(t, "beside-refused", "1")
		waitStatus(t, a, "0-broken.yaml", false, "not valid YAML")
		waitStatus(t, a, "0-refused.yaml", false, "0-refused.yaml:1: ConfigMap Not_A_Name")
		waitStatus(t, a, "0-chart.yaml", false, "no Helm controller")
		waitEvent(t, "ParseManifestFailed", "0-broken.yaml")
		waitEvent(t, "ApplyManifestFailed", "HelmChart traefik: Postern has no Helm controller")
		waitGone(t, a, "configmap", "never")
	})
	t.Run("each server's files count, but an older copy undoes nothing", func(t *testing.T) {
		waitValue(t, "only-b", "1")
		waitStatus(t, b, "app.yaml", false, "server a has a later version")
		if got := get(t, "app", ".data.v"); got != "first" {
			t.Errorf("the value is %q", got)
		}
	})
	t.Run("a change, a move, a skip and a removal", func(t *testing.T) {
		waitValue(t, "skipped", "first")
		waitStatus(t, a, "removed.yaml", true, "applied")
		uid := get(t, "moved", ".metadata.uid")
		writeManifest(t, a.Host, "skipped.yml.skip")
		writeManifest(t, a.Host, "skipped.yml", configMap("skipped", "second"))
		must(t, os.Remove(manifestPath(a.Host, "removed.yaml")))
		writeManifest(t, a.Host, "later.yaml", configMap("moved", "2"))
		writeManifest(t, a.Host, "app.yaml", configMap("app", "second"))
		writeManifest(t, a.Host, "0-broken.yaml", configMap("mended", "1"))
		writeManifest(t, a.Host, "extras/a.json")

		waitValue(t, "app", "second")
		waitValue(t, "mended", "1")
		waitGone(t, a, "configmap", "dropped")
		waitStatus(t, a, "0-broken.yaml", true, "applied")
		waitStatus(t, a, "skipped.yml", true, "skipped")
		waitStatus(t, a, "extras/a.json", false, "is empty")
		waitValue(t, "moved", "2")
		if got := get(t, "skipped", ".data.v") + get(t, "removed", ".data.v") + get(t, "extra", ".metadata.name"); got != "first1extra" || get(t, "moved", ".metadata.uid") != uid {
			t.Errorf("a file that is skipped, removed or empty changed its objects (%s), or a moved object was made anew", got)
		}
	})
	t.Run("the copy that is written last wins", func(t *testing.T) {
		writeManifest(t, hostB, "app.yaml", configMap("app", "third"))
		waitValue(t, "app", "third")
		waitStatus(t, a, "app.yaml", false, "server b has a later version")
		writeManifest(t, a.Host, "app.yaml", "# the same", configMap("app", "third"))
		waitStatus(t, a, "app.yaml", true, "applied")
	})
	t.Run("each server answers for metrics", func(t *testing.T) {
		for _, s := range []*lab.Server{a, b} {
			s.WaitKubectl(t, "NodeMetricsList", "get", "--raw", "/apis/metrics.k8s.io/v1beta1/nodes")
		}
	})
	t.Run("an operator's APIService is left alone", func(t *testing.T) {
		a.Apply(t, theirAPIService)
		waitStatus(t, a, "metrics API", true, "left to the Service kube-system/metrics-server")
		// With our label it would not outlast an API server's start.
		a.WaitKubectl(t, `[{"k8s-app":"metrics-server"}]`, "get", apiService, "-o", "jsonpath=[{.metadata.labels}]")
		a.Kubectl(t, "delete", apiService, "--wait=false").OK(t)
		a.WaitKubectl(t, "NodeMetricsList", "get", "--raw", "/apis/metrics.k8s.io/v1beta1/nodes")
	})
	t.Run("one server's disable deletes for all", func(t *testing.T) {
		writeManifest(t, a.Host, "extras/a.json", configMap("extra", "1"))
		waitValue(t, "extra", "1")
		b.Restart(t, "--disable=extras,only-b,metrics-server")
		waitStatus(t, b, "only-b.yaml", true, "disable names it")
		waitGone(t, a, "configmap", "extra", "only-b")
		waitStatus(t, a, "extras/a.json", false, "server b has it in disable")
		waitStatus(t, a, "metrics API", true, "off: server b")
		waitGone(t, a, apiService)

		b.Args = slices.DeleteFunc(b.Args, func(arg string) bool { return strings.Contains(arg, "extras") })
		b.Restart(t)
		b.WaitKubectl(t, "only-b", "get", "configmap", "extra", "only-b")
		b.WaitKubectl(t, "NodeMetricsList", "get", "--raw", "/apis/metrics.k8s.io/v1beta1/nodes")
	})
}
