//go:build linux

package nodes_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/postern-project/postern/integration/lab"
)

// The till serves its volumes, and the customer passes requests on to it by the Service's name.
const shopManifest = `
{apiVersion: v1, kind: Secret, metadata: {name: till}, stringData: {pin: "4711"}}
---
{apiVersion: v1, kind: Secret, metadata: {name: coupon}, stringData: {CODE: spring}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: till}, data: {prices: low}}
---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: sales}, spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], hostPath: {path: /var/lib/sales}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: sales}, spec: {volumeName: sales, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
---
{apiVersion: v1, kind: Service, metadata: {name: till}, spec: {selector: {app: till}, ports: [{port: 80, targetPort: 8080}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: tills}, spec: {clusterIP: None, selector: {app: till}}}
---
apiVersion: v1
kind: Pod
metadata: {name: till, labels: {app: till}}
spec:
  nodeName: shop
  terminationGracePeriodSeconds: 1
  volumes:
    - {name: secret, secret: {secretName: till}}
    - {name: config, configMap: {name: till}}
    - {name: sales, persistentVolumeClaim: {claimName: sales}}
  containers:
    - name: main
      image: ` + lab.BusyboxImage + `
      command: [sh, -c, 'echo start >>/sales/log; echo $(cat /secret/pin) $(cat /config/prices) $(cat /sales/log) $(cut -c-3 /var/run/secrets/kubernetes.io/serviceaccount/token) >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
      volumeMounts: [{name: secret, mountPath: /secret}, {name: config, mountPath: /config}, {name: sales, mountPath: /sales}]
      readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 30}
---
apiVersion: v1
kind: Pod
metadata: {name: customer, labels: {app: customer}}
spec:
  nodeName: shop
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: ` + lab.BusyboxImage + `
      command: [sh, -c, 'mkdir /tmp/cgi-bin; printf "#!/bin/sh\necho\ntimeout 3 wget -qO- \$QUERY_STRING" >/tmp/cgi-bin/get; chmod +x /tmp/cgi-bin/get; exec httpd -f -p 8080 -h /tmp']
      ports: [{containerPort: 8080, hostPort: 8081}]
---
apiVersion: v1
kind: Pod
metadata: {name: advert, labels: {app: advert}}
spec:
  nodeName: shop
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: ` + lab.BusyboxImage + `
      command: [sh, -c, 'echo $CODE >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
      envFrom: [{secretRef: {name: coupon}}]
      ports: [{containerPort: 8080, hostPort: 8082}]
`

func TestAShopRebootsOfflineAndCatchesUp(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	host, shop := l.Host(t, "server"), l.NodeHost(t, "shop")
	// Without a scheduler no CoreDNS pod runs, at the shop or anywhere.
	c := newCluster(t, l, host.StartServer(t, "--disable-agent", "--disable-scheduler",
		"--kube-apiserver-arg=default-unreachable-toleration-seconds=1",
		"--kube-controller-manager-arg=node-monitor-grace-period=15s", "--kube-controller-manager-arg=node-monitor-period=1s"))
	c.keepAnotherNodeUp(t)
	quickLease := shop.WriteFile(t, "kubelet.yaml", "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nnodeLeaseDurationSeconds: 12\n")
	agent := shop.StartAgent(t, c.Server, "--node-autonomy", "--kubelet-arg=config="+quickLease)
	c.waitNode(t, "shop", takesPods)
	// The till gets a high address, and so surely another one after the reboot.
	shop.WriteFile(t, "/run/postern/node/leases/postern/last_reserved_ip.0", "10.42.0.100")
	c.Apply(t, shopManifest)
	till := c.waitPod(t, "till")
	c.waitPod(t, "customer")
	c.waitPod(t, "advert")
	c.WaitKubectl(t, "1", "get", "pod", "till", `-o=jsonpath={.metadata.annotations.postern\.io/toleration-seconds}`)
	c.WaitKubectl(t, "shop", "get", "nodes", "-l", "postern.io/autonomy=true")
	service, err := c.api.CoreV1().Services("default").Get(t.Context(), "till", metav1.GetOptions{})
	if err != nil {
		t.Fatal(err)
	}
	fromCustomer := func(url string) string { return "http://" + shop.Address(8081) + "/cgi-bin/get?" + url }
	byAddress, advert := fromCustomer("http://"+service.Spec.ClusterIP), "http://"+shop.Address(8082)
	waitGet(t, shop, byAddress, "4711 low start eyJ")
	waitStatusMatch(t, shop, "all on disk")

	heal := shop.Isolate(t)
	// This pod opts out, so its eviction shows that the others' toleration would have run out.
	c.Apply(t, `{apiVersion: v1, kind: Pod, metadata: {name: witness, annotations: {postern.io/autonomy: "false"}}, spec: {nodeName: shop, containers: [{name: main, image: none}]}}`)
	c.WaitKubectl(t, "Terminating", "get", "pod", "witness")
	c.WaitKubectl(t, "false", "get", "endpointslices", "-l", "kubernetes.io/service-name=till", "-o=jsonpath={..conditions.ready}")
	since := waitStatusMatch(t, shop, `offline since \S+`)
	waitGet(t, shop, fromCustomer("http://till"), "4711 low start eyJ")
	waitStatusMatch(t, shop, "all on disk")

	shop.Reboot(t)
	agent.Restart(t)
	const restarted = "4711 low start start eyJ"
	waitGet(t, shop, fromCustomer("http://till"), restarted)
	waitGet(t, shop, fromCustomer("http://tills.default.svc.cluster.local:8080"), restarted)
	waitGet(t, shop, advert, "spring")
	waitStatusMatch(t, shop, regexp.QuoteMeta(since))
	cache := filepath.Join(shop.DataDir, "agent", "autonomy")
	checkOwnerOnly(t, cache)
	if !cacheHolds(t, cache, "coupon") {
		t.Error("the cache lacks the advert's Secret")
	}

	c.Kubectl(t, "delete", "pod", "advert", "--force").OK(t)
	heal()
	// The Service must answer all the way through catching up.
	lab.Eventually(t, "the shop to catch up", func() error {
		if got, err := shop.Get(byAddress); strings.TrimSpace(got) != restarted {
			t.Fatalf("while catching up, the Service answered %q, %v", got, err)
		}
		if len(agent.Log().Lines("The node has caught up")) == 0 {
			return errors.New("it has not")
		}
		return nil
	})
	now := c.waitPod(t, "till")
	if now.UID != till.UID || now.Status.PodIP == till.Status.PodIP || now.Status.ContainerStatuses[0].RestartCount != 1 {
		t.Errorf("want pod %s with one restart and another address than %s, got %s with %+v", till.UID, till.Status.PodIP, now.UID, now.Status)
	}
	lab.Eventually(t, "the deleted pod and its Secret to go", func() error {
		if _, err := shop.Get(advert); err == nil || cacheHolds(t, cache, "coupon") {
			return fmt.Errorf("one is left; the pod answers: %t", err == nil)
		}
		return nil
	})
	waitGet(t, shop, byAddress, restarted)

	agent.Restart(t, "--node-autonomy=false")
	c.WaitKubectl(t, "[1]", "get", "pod", "till", `-o=jsonpath=[{.spec.tolerations[?(@.key=="`+corev1.TaintNodeUnreachable+`")].tolerationSeconds}]`)
	agent.WaitReady(t)
	if _, err := os.Stat(cache); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the cache has outlived its key: %v", err)
	}
	agent.Restart(t, "--node-autonomy")
	waitStatusMatch(t, shop, `[1-9]\d* answers, .* all on disk`)

	// A server's refusal erases the cache, also if the agent then cannot start.
	agent.Stop(t)
	c.Kubectl(t, "delete", "node", "shop").OK(t)
	c.WaitLog(t, "Node was deleted", "shop")
	agent.Restart(t, "--token=not-the-token")
	agent.Wait(t)
	if _, err := os.Stat(filepath.Join(cache, "cache")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the cache has outlived a refusal: %v", err)
	}
}

// keepAnotherNodeUp is needed because Kubernetes evicts nothing while every node is down.
func (c *cluster) keepAnotherNodeUp(t *testing.T) {
	t.Helper()
	c.StandInNode(t, c.lab.Host(t, "office"))
	leases := c.api.CoordinationV1().Leases(corev1.NamespaceNodeLease)
	if _, err := leases.Create(t.Context(), &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "office"}}, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	go wait.UntilWithContext(t.Context(), func(ctx context.Context) {
		if lease, err := leases.Get(ctx, "office", metav1.GetOptions{}); err == nil {
			lease.Spec.RenewTime = new(metav1.NowMicro())
			_, _ = leases.Update(ctx, lease, metav1.UpdateOptions{}) // the next one will do
		}
	}, 2*time.Second)
}

// waitStatusMatch returns the first match of pattern in postern status.
func waitStatusMatch(t *testing.T, h *lab.Host, pattern string) (match string) {
	t.Helper()
	lab.Eventually(t, "status to say "+pattern, func() error {
		status := h.Postern(t, "status").Output()
		if match = regexp.MustCompile(pattern).FindString(status); match == "" {
			return errors.New(status)
		}
		return nil
	})
	return match
}

func checkOwnerOnly(t *testing.T, dir string) {
	t.Helper()
	err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %s", path, info.Mode())
		}
		return nil // a file may be replaced meanwhile
	})
	if err != nil {
		t.Fatal(err)
	}
}

// cacheHolds looks at the keys, which are plain text in the files.
func cacheHolds(t *testing.T, dir, secret string) bool {
	t.Helper()
	files, _ := filepath.Glob(filepath.Join(dir, "cache", "*.gz"))
	return slices.ContainsFunc(files, func(path string) bool {
		file, _ := os.ReadFile(path) // it may have just gone
		zip, err := gzip.NewReader(bytes.NewReader(file))
		if err != nil {
			return false
		}
		text, _ := io.ReadAll(zip)
		return bytes.Contains(text, []byte("metadata.name="+secret))
	})
}
