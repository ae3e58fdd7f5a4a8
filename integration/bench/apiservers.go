//go:build linux

package main

import (
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	admissionv1 "k8s.io/api/admission/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/postern-project/postern/integration/lab"
)

// The ways from an API server to the node.
const (
	viaPostern = iota
	viaKonnectivity
	noTunnel
	ways
)

var wayNames = [ways]string{names[postern], names[konnectivity], "No tunnel"}

const (
	webhookPort = 9443
	copiedBytes = 256 << 20
	logLines    = 50_000
	logLine     = "GET /api/v1/orders/4711 200 0.012s till-3 Mozilla/5.0 (X11; Linux x86_64) request-id=6f1c2a9e-5b7d"
)

// The pod is on its node's network, so that an API server without a tunnel has a route to its webhook.
const workload = `
apiVersion: v1
kind: Pod
metadata: {name: work, labels: {app: work}}
spec:
  nodeName: edge
  hostNetwork: true
  containers:
  - name: main
    image: %[1]s
    command: [sh, -c, "head -c %[2]d /dev/urandom >/tmp/big; yes '%[3]s' | head -n %[4]d; touch /tmp/ready; sleep 86400"]
    ports: [{containerPort: %[5]d}]
---
apiVersion: v1
kind: Service
metadata: {name: hook}
spec: {selector: {app: work}, ports: [{port: 443, targetPort: %[5]d}]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: hook}
webhooks:
- name: hook.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {namespace: default, name: hook}, caBundle: %[6]s}
  objectSelector: {matchLabels: {guarded: "true"}}
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]
`

const egressToSocket = `
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
- name: cluster
  connection: {proxyProtocol: HTTPConnect, transport: {uds: {udsName: %q}}}
`

// apiServers is one cluster with a real node, and a copy of its API server for each way.
// One process will not do, since it keeps its connections to webhooks and kubelets.
type apiServers struct {
	center, edge *lab.Host
	clusters     [ways]*lab.Cluster
	hookCalls    atomic.Int64
}

func newAPIServers(t lab.T) *apiServers {
	l := lab.New(t)
	a := &apiServers{center: l.Host(t, "center"), edge: l.NodeHost(t, "edge")}
	server := a.center.StartServer(t, "--debug=false", "--egress-selector-mode=pod", "--disable-agent", "--disable-scheduler",
		"--disable=coredns,metrics-server", "--kube-apiserver-arg=enable-aggregator-routing=true")
	a.edge.StartAgent(t, server, "--debug=false", "--disable-kube-proxy")
	others := newPeers(t, a.center)
	socket, _ := others.start(t, konnectivity, a.edge, a.center, 8091)

	line, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", a.center.Processes(t, "kube-apiserver")[0]))
	must(t, err)
	own := strings.Split(strings.TrimRight(string(line), "\x00"), "\x00")
	// Postern's own has the cluster's other work to do, so it gets a copy too. Only it knows nodes by their aliases.
	plain := slices.DeleteFunc(slices.Clone(own), func(arg string) bool {
		return strings.HasPrefix(arg, "--kubelet-preferred-address-types=") || strings.HasPrefix(arg, "--egress-selector-config-file=")
	})
	plain = append(plain, "--kubelet-preferred-address-types=InternalIP")
	egress := "--egress-selector-config-file=" + a.center.WriteFile(t, "egress.yaml", fmt.Sprintf(egressToSocket, socket))
	for way, args := range [ways][]string{viaPostern: own, viaKonnectivity: slices.Concat(plain, []string{egress}), noTunnel: plain} {
		port := strconv.Itoa(7443 + way)
		a.center.Start(t, slices.Concat(args, []string{"--secure-port=" + port})...) // the last of a flag counts
		a.clusters[way] = a.clientOf(t, server, port)
	}

	a.serveWebhook(t, others)
	authority, err := os.ReadFile(others.cert)
	must(t, err)
	server.Apply(t, fmt.Sprintf(workload, lab.BusyboxImage, copiedBytes, logLine, logLines, webhookPort, base64.StdEncoding.EncodeToString(authority)))
	server.WaitKubectl(t, "ready", "exec", "work", "--", "ls", "/tmp/ready")
	return a
}

func (a *apiServers) clientOf(t lab.T, server *lab.Server, port string) *lab.Cluster {
	config, err := clientcmd.LoadFromFile(server.Kubeconfig)
	must(t, err)
	for _, cluster := range config.Clusters {
		cluster.Server = "https://" + net.JoinHostPort("127.0.0.1", port)
	}
	text, err := clientcmd.Write(*config)
	must(t, err)
	return a.center.Cluster(a.center.WriteFile(t, port+".yaml", string(text)))
}

func (a *apiServers) serveWebhook(t lab.T, keys peers) {
	pair, err := tls.LoadX509KeyPair(keys.cert, keys.key)
	must(t, err)
	listener := tls.NewListener(a.edge.Listen(t, a.edge.Address(webhookPort)), &tls.Config{Certificates: []tls.Certificate{pair}})
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil || review.Request == nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		a.hookCalls.Add(1)
		review.Request, review.Response = nil, &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(review)
	})}
	go func() { _ = server.Serve(listener) }()
}
