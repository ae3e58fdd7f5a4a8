//go:build linux

package nodes_test

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"github.com/postern-project/postern/integration/lab"
)

// extensionTLS is what the workload needs to serve as a webhook and an API.
type extensionTLS map[string]string

func (c *cluster) newExtensionTLS(t *testing.T) extensionTLS {
	t.Helper()
	chain, key, err := cert.GenerateSelfSignedCertKey("hook.default.svc", nil, []string{"outside.default.svc", "guard.default.svc"})
	if err != nil {
		t.Fatal(err)
	}
	files := extensionTLS{"tls.crt": string(chain), "tls.key": string(key)}
	lab.Eventually(t, "the front proxy's authority", func() error {
		published, err := c.api.CoreV1().ConfigMaps("kube-system").Get(t.Context(), "extension-apiserver-authentication", metav1.GetOptions{})
		if err == nil {
			files["front-proxy.crt"] = published.Data["requestheader-client-ca-file"]
		}
		return err
	})
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "hook"}, StringData: files}
	if _, err := c.api.CoreV1().Secrets("default").Create(t.Context(), secret, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	return files
}

func (e extensionTLS) bundle() string { return base64.StdEncoding.EncodeToString([]byte(e["tls.crt"])) }

// extensionPod is a pod and a Service of that name, which serve the webhook and the API.
func extensionPod(name, podFields string) string {
	return podManifest(name, podSpec(podFields+" volumes: [{name: tls, secret: {secretName: hook}}],",
		`args: [-tls-dir=/tls, "-listen=:8082"], volumeMounts: [{name: tls, mountPath: /tls}],`)) +
		serviceManifest(name, "ports: [{port: 443, targetPort: 8443}]")
}

// webhook fails closed. match holds its rules and selectors.
func (e extensionTLS) webhook(service, match string) string {
	return fmt.Sprintf(`---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: %s}
webhooks:
  - {name: %[1]s.lab.test, failurePolicy: Fail, sideEffects: None, admissionReviewVersions: [v1],
     clientConfig: {caBundle: %s, service: {namespace: default, name: %[1]s, path: /admit}}, %[3]s}
`, service, e.bundle(), match)
}

// configMapsLabelled matches the ConfigMaps that checkAdmission sends to a webhook.
func configMapsLabelled(service string) string {
	return fmt.Sprintf(`objectSelector: {matchLabels: {checked-by: %s}},
     rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}]`, service)
}

func (e extensionTLS) apiService() string {
	return fmt.Sprintf(`---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.lab.test}
spec: {group: lab.test, version: v1, groupPriorityMinimum: 100, versionPriority: 100,
  caBundle: %s, service: {namespace: default, name: hook}}
`, e.bundle())
}

// checkAdmission waits until the webhook behind a Service refuses one object, in the name of who serves it, and admits another.
func (c *cluster) checkAdmission(t *testing.T, service, servedBy string) {
	t.Helper()
	create := func(forbidden string) error {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "checked-", Labels: map[string]string{"checked-by": service, "forbidden": forbidden}}}
		_, err := c.api.CoreV1().ConfigMaps("default").Create(t.Context(), object, metav1.CreateOptions{})
		return err
	}
	lab.Eventually(t, "the webhook's verdicts", func() error {
		if err := create("true"); err == nil || !strings.Contains(err.Error(), "forbidden by "+servedBy) {
			return fmt.Errorf("a forbidden object got: %w", err)
		}
		return create("false")
	})
}

// startOutsideWebhook serves the webhook on the hub, behind an ExternalName Service.
func (c *cluster) startOutsideWebhook(t *testing.T, files extensionTLS) {
	t.Helper()
	hub := c.lab.Hub
	for name, content := range files {
		hub.WriteFile(t, name, content)
	}
	hub.Start(t, workload.Path(t), "-tls-dir="+hub.Dir, "-tls-listen=:443")
	c.lab.Resolve(t, "hook.example.com", hub.IP)
	c.Apply(t, `{apiVersion: v1, kind: Service, metadata: {name: outside}, spec: {type: ExternalName, externalName: hook.example.com}}`)
	c.Apply(t, files.webhook("outside", configMapsLabelled("outside")))
}
