//go:build linux

package addons_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/integration/lab"
)

const workloads = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: busy}
spec:
  selector: {matchLabels: {app: busy}}
  template:
    metadata: {labels: {app: busy}}
    spec:
      nodeName: shop-1
      terminationGracePeriodSeconds: 0
      containers:
      - {name: main, image: "%[1]s", command: [sh, -c, "while :; do :; done"], resources: {requests: {cpu: 10m}, limits: {cpu: 50m}}}
---
apiVersion: v1
kind: Pod
metadata: {name: idle}
spec:
  nodeName: shop-2
  containers: [{name: main, image: "%[1]s", command: [sleep, "3600"]}]
`

const autoscaler = `
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: busy}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: busy}
  maxReplicas: 2
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}]
`

const readers = `
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: ServiceAccount, metadata: {name: scraper}}
- {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: scraper}, rules: [{apiGroups: [""], resources: [nodes/metrics], verbs: [get]}]}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRoleBinding
  metadata: {name: scraper}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: scraper}
  subjects: [{kind: ServiceAccount, name: scraper, namespace: default}]
- apiVersion: rbac.authorization.k8s.io/v1
  kind: RoleBinding
  metadata: {name: viewer}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
  subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: viewer}]
`

// use is a row of kubectl top.
type use struct{ millicores, mebibytes int }

// waitTop repeats kubectl top until check accepts its rows that have figures.
func waitTop(t *testing.T, s *lab.Server, kind string, check func(map[string]use) bool) {
	t.Helper()
	lab.Eventually(t, "kubectl top "+kind, func() error {
		result, rows := s.Kubectl(t, "top", kind, "--no-headers"), map[string]use{}
		for line := range strings.Lines(result.Stdout) {
			var name string
			var u use
			var percent int
			if _, err := fmt.Sscanf(line, "%s %dm %dMi", &name, &u.millicores, &u.mebibytes); err == nil {
				rows[strings.Split(name, "-")[0]] = u
			} else if _, err := fmt.Sscanf(line, "%s %dm %d%% %dMi", &name, &u.millicores, &percent, &u.mebibytes); err == nil {
				rows[name] = u
			}
		}
		if result.Code != 0 || !check(rows) {
			return errors.New(result.Output())
		}
		return nil
	})
}

// Both shops have the same address behind their routers, so the server can dial neither.
func TestShopsBehindNAT(t *testing.T) {
	t.Parallel()
	lab.NeedRoot(t)
	l := lab.New(t)
	hq := l.Host(t, "hq")
	writeManifest(t, hq, "workloads.yaml", fmt.Sprintf(workloads, lab.BusyboxImage))
	writeManifest(t, hq, "readers.yaml", readers)
	server := hq.StartServer(t, "--disable-agent", "--disable-scheduler", "--disable=coredns",
		"--kube-controller-manager-arg=horizontal-pod-autoscaler-sync-period=2s", "--kube-controller-manager-arg=horizontal-pod-autoscaler-cpu-initialization-period=0s")
	lost := l.Site(t, "shop-2", lab.PortPreserving)
	shop := l.Site(t, "shop-1", lab.PortPreserving).NodeHost(t, "shop-1")
	for _, h := range []*lab.Host{shop, lost.NodeHost(t, "shop-2")} {
		h.StartAgent(t, server, "--disable-kube-proxy")
	}

	t.Run("manifests that were there at the start run pods", func(t *testing.T) {
		server.WaitKubectl(t, "Running Running", "get", "pods", "-o", "jsonpath={.items[*].status.phase}")
		waitStatus(t, server, "workloads.yaml", true, "applied, objects 2")
	})
	t.Run("no kubelet is read until somebody asks", func(t *testing.T) {
		waitStatus(t, server, "metrics API", true, "serving")
		if dials := server.Log().Lines("egress proxy dialing"); len(dials) > 0 {
			t.Errorf("the server dialled: %q", dials)
		}
	})
	t.Run("kubectl top", func(t *testing.T) {
		waitTop(t, server, "nodes", func(rows map[string]use) bool {
			return len(rows) == 2 && rows["shop-1"].millicores > 0 && rows["shop-2"].mebibytes > 0
		})
		// The busy pod uses what its limit allows, or less on a busy machine.
		waitTop(t, server, "pods", func(rows map[string]use) bool {
			return len(rows) == 2 && rows["busy"].millicores >= 10 && rows["busy"].millicores <= 75 && rows["idle"].millicores <= 2
		})
		server.WaitLog(t, "dialing", "via Session to shop-2")
		server.WaitKubectl(t, "idle", "top", "pod", "idle", "--containers", "--as=viewer")
		server.Kubectl(t, "top", "pods", "--as=stranger").Fails(t, "forbidden")
	})
	t.Run("an autoscaler scales", func(t *testing.T) {
		writeManifest(t, hq, "autoscaler.yaml", autoscaler)
		server.WaitKubectl(t, "2", "get", "deployment", "busy", "-o", "jsonpath={.status.readyReplicas}")
	})
	t.Run("a kubelet is verified by the published CA, as metrics-server would", func(t *testing.T) {
		core := server.Client(t).CoreV1()
		token, err := core.ServiceAccounts("default").CreateToken(t.Context(), "scraper", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
		must(t, err)
		scrape := func(configMap string) (string, error) {
			roots := x509.NewCertPool()
			roots.AppendCertsFromPEM([]byte(server.WaitKubectl(t, "CERTIFICATE", "-n", "kube-system", "get", "configmap", configMap, "-o", `jsonpath={.data.ca\.crt}`)))
			request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+shop.Address(10250)+"/metrics/resource", nil)
			must(t, err)
			request.Header.Set("Authorization", "Bearer "+token.Status.Token)
			response, err := (&http.Transport{DialContext: shop.DialContext, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots}}).RoundTrip(request)
			if err != nil {
				return "", err
			}
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			return string(body), err
		}
		if page, err := scrape("kubelet-serving-ca"); err != nil || !strings.Contains(page, "node_cpu_usage_seconds_total") {
			t.Errorf("%v: %s", err, page)
		}
		if _, err := scrape("kube-root-ca.crt"); !errors.As(err, new(x509.UnknownAuthorityError)) {
			t.Errorf("pods would take a kubelet for the API server: %v", err)
		}
	})
	t.Run("a shop that is cut off hinders nothing", func(t *testing.T) {
		lost.Router.Isolate(t)
		server.Kubectl(t, "create", "namespace", "brief").OK(t)
		server.Kubectl(t, "delete", "namespace", "brief", "--wait=false").OK(t)
		waitTop(t, server, "nodes", func(rows map[string]use) bool { return len(rows) == 1 && rows["shop-1"].mebibytes > 0 })
		server.Kubectl(t, "top", "node", "shop-2").Fails(t, "no metrics for shop-2: ")
		server.WaitKubectl(t, "PodMetrics", "api-resources")
		waitGone(t, server, "namespace", "brief")
	})
}
