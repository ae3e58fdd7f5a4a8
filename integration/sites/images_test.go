//go:build linux

package sites_test

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/integration/lab"
)

const registriesFile = "/etc/postern/registries.yaml"

// East has two nodes and west one, with the first's address. Only east-1 was given archives, even of pause.
func TestImagesReachShops(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	server := l.Host(t, "server").StartServer(t, "--disable-agent", "--disable=coredns,metrics-server", "--embedded-registry", "--system-default-registry=plant.lab.test")
	r := startRegistry(t, l.Host(t, "registry"))
	east := l.Site(t, "east", lab.PortPreserving)
	east1, east2, west := east.NodeHost(t, "east-1"), east.NodeHost(t, "east-2"), l.Site(t, "west", lab.NoUDP).NodeHost(t, "west")
	unneeded, _ := filepath.Glob(filepath.Join(east1.DataDir, "agent/images/*coredns*"))
	for _, path := range append(unneeded, filepath.Join(east2.DataDir, "agent/images"), filepath.Join(west.DataDir, "agent/images")) {
		must(t, os.RemoveAll(path))
	}
	lab.Image{Name: "lab.test/imported:1", Command: []string{"sh", "-c", "echo imported; sleep 3600"}}.AddTo(t, east1)

	west.WriteFile(t, registriesFile, "mirrors:\n  docker.io:\n    endpoints: [a]\n")
	west.Postern(t, "agent", "--server="+server.URL(), "--token=x").Fails(t, registriesFile+":3: unknown key; did you mean endpoint?")

	agents := map[*lab.Host]*lab.Agent{}
	for _, h := range []*lab.Host{east1, east2, west} {
		file := fmt.Sprintf(`
mirrors:
  "*":
    endpoint: ["%[1]s:5999", "%[1]s:5000"]
    rewrite: {"^library/(.*)": "hub-cache/$1"}
configs:
  "%[1]s:5000":
    auth: {username: %[2]s, password: %[3]s}
    tls: {ca_file: ca.crt}
`, r.Host.IP, registryUser, registryPassword)
		if h == west {
			file = "mirrors: {lab.test: , plant.lab.test: }\nconfigs: {'" + registryName + ":5000': {tls: {ca_file: ca.crt}}}"
		}
		h.WriteFile(t, registriesFile, file)
		h.WriteFile(t, "/etc/postern/ca.crt", string(r.ca))
		h.WriteFile(t, "/etc/hosts", fmt.Sprintln("127.0.0.1 localhost\n"+r.Host.IP.String(), registryName))
		agents[h] = h.StartAgent(t, server, "--disable-default-registry-endpoint", "--disable-kube-proxy", metricsFlag)
	}
	till, damaged := r.push(t, "hub-cache/till", "1"), r.push(t, "hub-cache/scale", "1")
	r.push(t, "team/private", "1")
	server.WaitKubectl(t, "west", "get", "node", "east-1", "east-2", "west")
	// Without this, the first pods would wait out the kubelet's back-off.
	for _, h := range []*lab.Host{east2, west} {
		lab.Eventually(t, "pause to be offered", func() error { return fetch(t, h, "plant.lab.test/pause:3.10").Err() })
	}
	runs := func(t *testing.T, pod, says string) {
		t.Helper()
		waitPod(t, server, pod)
		server.WaitKubectl(t, says, "logs", pod)
	}
	shows := func(t *testing.T, pod, cause string) {
		t.Helper()
		server.WaitKubectl(t, cause, "get", "events", "--field-selector=involvedObject.name="+pod)
	}
	private := registryName + ":5000/team/private:1"
	server.Kubectl(t, "create", "secret", "docker-registry", "login", "--docker-server="+registryName+":5000",
		"--docker-username="+registryUser, "--docker-password="+registryPassword).OK(t)
	server.Apply(t, imagePod("till-1", east1, "till:1", "")+imagePod("till-2", east2, "till:1", "")+imagePod("scale-1", east1, "scale:1", "")+
		imagePod("near", east2, "lab.test/imported:1", "")+imagePod("far", west, "lab.test/imported:1", "")+imagePod("absent", west, "lab.test/absent:1", "")+
		imagePod("no-login", west, private+"x", "")+imagePod("login", west, private, "imagePullSecrets: [{name: login}],"))

	t.Run("a shop pulls once through a mirror with a rewrite, a password and a private CA", func(t *testing.T) {
		runs(t, "till-1", "hub-cache/till")
		runs(t, "till-2", "hub-cache/till")
		runs(t, "scale-1", "hub-cache/scale")
		if got, once := imageBytes(t, east1, "registry")+imageBytes(t, east2, "registry"), till.Size+damaged.Size; got < once || got >= once+till.Size {
			t.Errorf("the shop took %d bytes from the registry for layers of %d", got, once)
		}
		waitStatus(t, east1, "mirrors", r.Host.Address(5999), "connection refused")
	})
	t.Run("a pod starts from an image that only another node has", func(t *testing.T) {
		runs(t, "near", "imported")
		runs(t, "far", "imported")
		if direct, relayed := imageBytes(t, east2, "direct"), imageBytes(t, east2, "relay"); direct < 1<<20 || relayed > 1<<20 {
			t.Errorf("the neighbour got %d bytes directly, and %d through the server", direct, relayed)
		}
		if direct, relayed := imageBytes(t, west, "direct"), imageBytes(t, west, "relay"); direct > 0 || relayed < 1<<20 {
			t.Errorf("the other shop got %d bytes directly, and %d through the server", direct, relayed)
		}
		shows(t, "absent", "disable-default-registry-endpoint forbids asking lab.test")
	})
	t.Run("a pod's own login is used, and its lack is explained", func(t *testing.T) {
		runs(t, "login", "team/private")
		shows(t, "no-login", registryName+":5000: it answered 401 Unauthorized; check")
	})
	t.Run("wrong content from a neighbour does not stop a pod", func(t *testing.T) {
		damage(t, east1, damaged)
		server.Apply(t, imagePod("scale-2", east2, "scale:1", ""))
		agents[east2].WaitLog(t, "does not match its digest", "east-1")
		runs(t, "scale-2", "hub-cache/scale")
	})
	t.Run("the password is in no log, annotation or generated file", func(t *testing.T) {
		texts := []string{server.Log().String(), server.Kubectl(t, "get", "nodes,events", "-o", "yaml").OK(t)}
		for h, agent := range agents {
			files := h.Run(t, "sh", "-c", `cat "$0"/logs/* "$0"/agent/etc/containerd.toml /run/postern/node/certs.d/*/*`, h.DataDir).OK(t)
			texts = append(texts, agent.Log().String(), files, h.Postern(t, "status").Output(), h.Postern(t, "config", "check").OK(t))
		}
		for _, text := range texts {
			if at := strings.Index(text, registryPassword); at >= 0 {
				t.Errorf("it follows: %s", text[max(0, at-200):at])
			}
		}
	})
	t.Run("neither a stranger nor a revoked node can fetch", func(t *testing.T) {
		content := "?digest=" + till.Digest.String()
		if status := statusOf(t, east.Router, nil, east1.Address(5001)+"/content"+content); status != http.StatusForbidden {
			t.Errorf("a stranger on the LAN got %d", status)
		}
		identity, err := tls.LoadX509KeyPair(filepath.Join(west.DataDir, "agent", string(join.ForAgent)+".crt"), filepath.Join(west.DataDir, "agent", string(join.ForAgent)+".key"))
		must(t, err)
		relay := server.Host.Address(6443) + "/v1-postern/images/relay" + content + "&node=east-1"
		if own, none := statusOf(t, west, &identity, relay), statusOf(t, west, nil, relay); own != http.StatusOK || none != http.StatusUnauthorized {
			t.Errorf("a node got %d, and a stranger %d", own, none)
		}
		server.Host.Postern(t, "node", "revoke", "west").OK(t)
		if status := statusOf(t, west, &identity, relay); status != http.StatusUnauthorized {
			t.Errorf("the revoked node got %d", status)
		}
	})
}

func imagePod(name string, node *lab.Host, image, fields string) string {
	return fmt.Sprintf("---\napiVersion: v1\nkind: Pod\nmetadata: {name: %s}\nspec: {%s nodeName: %s, hostNetwork: true, automountServiceAccountToken: false, containers: [{name: main, image: %q}]}\n",
		name, fields, node.Name, image)
}

// fetch gets an image's content by the node's hosts files, without the kubelet.
func fetch(t *testing.T, h *lab.Host, image string) lab.Result {
	return h.Run(t, "ctr", "--address=/run/postern/node/containerd.sock", "--namespace=probe", "content", "fetch", "--hosts-dir=/run/postern/node/certs.d", image)
}

func imageBytes(t *testing.T, h *lab.Host, source string) int64 {
	page, err := h.Get("http://127.0.0.1:9100/metrics")
	must(t, err)
	_, rest, _ := strings.Cut(page, fmt.Sprintf("\npostern_image_bytes_total{source=%q} ", source))
	text, _, _ := strings.Cut(rest, "\n")
	value, _ := strconv.ParseFloat(text, 64) // a source that was never used has no series
	return int64(value)
}

// damage changes a layer as a failing disk would.
func damage(t *testing.T, h *lab.Host, layer oci.Descriptor) {
	path := filepath.Join(h.DataDir, "agent/containerd/io.containerd.content.v1.content/blobs/sha256", layer.Digest.Encoded())
	content, err := os.ReadFile(path)
	must(t, err)
	content[len(content)/2]++
	must(t, os.WriteFile(path, content, 0o444))
}

func statusOf(t *testing.T, from *lab.Host, identity *tls.Certificate, url string) int {
	settings := &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"postern", "http/1.1"}}
	if identity != nil {
		settings.Certificates = []tls.Certificate{*identity}
	}
	response, err := (&http.Client{Transport: &http.Transport{DialContext: from.DialContext, TLSClientConfig: settings}}).Get("https://" + url)
	must(t, err)
	defer response.Body.Close()
	return response.StatusCode
}
