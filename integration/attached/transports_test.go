//go:build linux

package attached_test

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/integration/lab"
)

// addWebhook runs, in a stand-in pod behind a Service, a webhook that fails closed and labels each object.
func (s *stock) addWebhook(t *testing.T, h *lab.Host, group, resource string) {
	t.Helper()
	pod := s.CreatePod(t, h, "hook")
	s.StandInService(t, "hook", 443, 8443, pod)
	leaf := s.issue(t, "hook", pki.Spec{CommonName: "hook", Hosts: []string{"hook.default.svc"}, Server: true})
	listener := tls.NewListener(h.Listen(t, net.JoinHostPort(pod.Status.PodIP, "8443")), &tls.Config{Certificates: []tls.Certificate{*leaf.Certificate()}})
	go func() { _ = http.Serve(listener, http.HandlerFunc(admit)) }()
	_, err := s.Client(t).AdmissionregistrationV1().MutatingWebhookConfigurations().Create(t.Context(), &registrationv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "hook"},
		Webhooks: []registrationv1.MutatingWebhook{{
			Name: "hook.lab.test", AdmissionReviewVersions: []string{"v1"},
			SideEffects: new(registrationv1.SideEffectClassNone), FailurePolicy: new(registrationv1.Fail),
			ClientConfig: registrationv1.WebhookClientConfig{CABundle: s.ca.PEM, Service: &registrationv1.ServiceReference{Namespace: "default", Name: "hook"}},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create, registrationv1.Update},
				Rule:       registrationv1.Rule{APIGroups: []string{group}, APIVersions: []string{"*"}, Resources: []string{resource}},
			}},
		}},
	}, metav1.CreateOptions{})
	must(t, err)
}

func admit(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
	if review.Request.Resource.Resource == "configmaps" {
		review.Response.PatchType = new(admissionv1.PatchTypeJSONPatch)
		review.Response.Patch = []byte(`[{"op":"add","path":"/metadata/labels","value":{"seen-by":"hook"}}]`)
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(review)
}

func (s *stock) awaitWebhook(t *testing.T) {
	t.Helper()
	maps := s.Client(t).CoreV1().ConfigMaps("default")
	lab.Eventually(t, "the webhook's label", func() error {
		made, err := maps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "probe-"}}, metav1.CreateOptions{})
		if err == nil && made.Labels["seen-by"] != "hook" {
			err = fmt.Errorf("the labels are %v", made.Labels)
		}
		return err
	})
}

func TestStockAPIServerUsesEachTransport(t *testing.T) {
	t.Parallel()
	s := newStock(t, "attached/egress-http-connect.yaml")
	edge, web := s.node(t, "edge")
	_, orphan := s.node(t, "orphan")
	s.addWebhook(t, edge, "", "configmaps")
	// Enough for the stream to move to a connection of its own, which is admitted anew.
	bulk := make([]byte, 16<<20)
	_, _ = rand.Read(bulk)
	edge.Serve(t, net.JoinHostPort(web.Status.PodIP, "8081"), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(bulk)
	}))

	s.host.WriteFile(t, "/etc/postern/config.yaml", read(t, shipped("attached-server.yaml")))
	s.host.WriteFile(t, "/etc/postern/kubeconfig.yaml", read(t, s.forServer))
	s.host.WriteFile(t, "/etc/postern/token", serverToken+"\n")
	postern := startServer(t, s.host, "--egress-listen=127.0.0.1:8131").await(t)
	for _, name := range []string{"egress-ca.crt", "egress-client.crt", "egress-client.key"} {
		s.host.WriteFile(t, sockets+name, read(t, postern.file("tls/"+name)))
	}
	agent := s.startAgent(t, edge, postern.url(), s.project(t, s.agentPod(t, edge, "agent"), "postern"), "--server-ca-file="+postern.file("tls/tunnel-ca.crt"))
	agent.WaitReady(t)

	for i, transport := range []struct{ name, client string }{
		{"http-connect", "unix:" + sockets + "http-connect.sock"}, {"grpc", "grpc:" + sockets + "grpc.sock"}, {"tcp", "127.0.0.1:"},
	} {
		t.Run(transport.name, func(t *testing.T) {
			if i > 0 {
				s.apiServer.Kill(t)
				s.apiServer.Restart(t, "--egress-selector-config-file="+shipped("attached/egress-"+transport.name+".yaml"))
				s.awaitAPI(t)
			}
			log := postern.Log().FromNow()
			s.WaitKubectl(t, web.Name, "get", "--raw", "/api/v1/namespaces/default/pods/web-edge:8080/proxy/")
			log.Wait(t, "dialing "+webOf(web)+" via Session to edge")
			got, err := s.Client(t).CoreV1().Pods("default").ProxyGet("http", web.Name, "8081", "/", nil).DoRaw(t.Context())
			if err != nil || !bytes.Equal(got, bulk) {
				t.Errorf("%d of %d bytes arrived, error %v", len(got), len(bulk), err)
			}
			s.awaitWebhook(t)
			log.Wait(t, ":8443 via Session to edge")
			if open := s.host.Postern(t, "connections", "-o", "json").OK(t); !strings.Contains(open, `"`+transport.client) {
				t.Errorf("no connection came from %s:\n%s", transport.client, open)
			}
			s.Kubectl(t, "get", "--raw", "/api/v1/namespaces/default/pods/"+orphan.Name+":8080/proxy/").Fails(t, "502", "no agent is connected for node orphan")
		})
	}

	t.Run("bulk streams got connections of their own", func(t *testing.T) {
		metrics, err := s.host.Get("http://127.0.0.1:9654/metrics")
		must(t, err)
		if !regexp.MustCompile(`postern_tunnel_moves_total{result="moved"} [1-9]`).MatchString(metrics) {
			t.Errorf("none moved:\n%s", metrics)
		}
	})

	t.Run("Konnectivity's test-client", func(t *testing.T) {
		run := func(mode string, pod *corev1.Pod, way ...string) lab.Result {
			// It closes its connection at any signal, and Go's preemption is one.
			return s.host.Run(t, slices.Concat([]string{
				"env", "GODEBUG=asyncpreemptoff=1", testClient.Path(t), "--mode=" + mode, "--request-host=" + pod.Status.PodIP, "--request-port=8080", "--test-requests=5",
			}, way)...)
		}
		unix := func(name string) []string {
			return []string{"--proxy-uds=" + sockets + name, "--proxy-host=", "--proxy-port=0"}
		}
		tcp := func(cert, key string) []string {
			return []string{"--proxy-host=127.0.0.1", "--proxy-port=8131", "--ca-cert=" + sockets + "egress-ca.crt", "--client-cert=" + cert, "--client-key=" + key}
		}
		for _, result := range []lab.Result{
			run("grpc", web, unix("grpc.sock")...),
			run("http-connect", web, unix("http-connect.sock")...),
			run("http-connect", web, tcp(sockets+"egress-client.crt", sockets+"egress-client.key")...),
		} {
			if result.OK(t); strings.Count(result.Output(), web.Name) != 5 {
				t.Errorf("want five answers of the pod:\n%s", result.Output())
			}
		}
		admin := s.client(t, "admin", "system:masters")
		run("http-connect", web, tcp(admin.CertFile, admin.KeyFile)...).Fails(t)
		postern.WaitLog(t, "refused a TLS client")
	})

	t.Run("a trial needs only kubeconfigs that the cluster has", func(t *testing.T) {
		trial := startServer(t, s.lab.Host(t, "trial"), "--kubeconfig="+s.Kubeconfig, "--lease-namespace=fresh").await(t)
		kubelet := s.kubeconfig(t, "system:node:edge", "system:nodes")
		agent := s.startAgent(t, edge, trial.Host.IP.String(), "--kubeconfig="+kubelet, "--token-file="+trial.file("agent-token"))
		agent.WaitReady(t)
		agent.WaitLog(t, "Tunnel authorizer adding Pod IP "+web.Status.PodIP+"/")
		trial.Host.Postern(t, "explain", "pod/default/web-edge:8080", "--dial").OK(t)
		s.WaitKubectl(t, "trial-", "-n", "fresh", "get", "leases")
		trial.Host.Postern(t, "token", "create").Fails(t, "attached server")
		if code := trial.Stop(t); code != 0 {
			t.Errorf("the server ended with status %d", code)
		}
		must(t, lacks(s.Kubectl(t, "-n", "fresh", "get", "leases").OK(t), "trial-"))
	})

	t.Run("the shipped roles suffice, and no Node is written", func(t *testing.T) {
		s.Kubectl(t, "delete", "node", "orphan").OK(t)
		lab.Eventually(t, "a healthy status", func() error { return s.host.Postern(t, "status").Err() })
		late := s.StandInPod(t, edge, "late")
		agent.WaitLog(t, "Tunnel authorizer adding Pod IP "+late.Status.PodIP+"/")
		postern.WaitLog(t, "updating Node edge Pod IP "+late.Status.PodIP+"/")
		if labels := s.Kubectl(t, "get", "node", "edge", "-o", "jsonpath={.metadata.labels}").OK(t); strings.Contains(labels, "egress") {
			t.Errorf("the Node has the labels %s", labels)
		}
	})
}
