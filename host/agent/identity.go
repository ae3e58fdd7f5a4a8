package agent

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// Files are what a node's programs read. Certificates are renewed in place.
type Files struct {
	KubeletKubeconfig, KubeProxyKubeconfig string
	KubeletCert, KubeletKey                string
	ClientCA                               string
}

// home is the directory that holds a node's identity.
type home string

var purposes = []join.Purpose{join.ForAgent, join.ForKubeletClient, join.ForKubeletServing, join.ForKubeProxy}

func (h home) path(name string) string    { return filepath.Join(string(h), name) }
func (h home) cert(p join.Purpose) string { return h.path(string(p) + ".crt") }
func (h home) key(p join.Purpose) string  { return h.path(string(p) + ".key") }
func (h home) serverCA() string           { return h.path("server-ca.crt") }
func (h home) memory() string             { return h.path("cluster.json") }

func (h home) files() Files {
	return Files{
		KubeletKubeconfig: h.path("kubelet.kubeconfig"), KubeProxyKubeconfig: h.path("kube-proxy.kubeconfig"),
		KubeletCert: h.cert(join.ForKubeletServing), KubeletKey: h.key(join.ForKubeletServing),
		ClientCA: h.path("client-ca.crt"),
	}
}

// memory is what a node keeps of its cluster, so that it can start while its first server is down.
type memory struct {
	Cluster join.Cluster `json:"cluster"`
	// Entry is the server that last answered a join.
	Entry join.Server `json:"entry"`
	// Servers holds the live ones first, and then some that were.
	Servers []join.Server `json:"servers"`
}

// identity is a node's standing in a cluster. It is replaced, never changed.
type identity struct {
	memory
	ca          []byte
	certificate *tls.Certificate
}

func (h home) load() (*identity, error) {
	id := &identity{}
	text, err := os.ReadFile(h.memory())
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &id.memory); err != nil {
		return nil, fmt.Errorf("%s: %w", h.memory(), err)
	}
	if id.ca, err = os.ReadFile(h.serverCA()); err != nil {
		return nil, err
	}
	for _, purpose := range purposes {
		pair, err := tls.LoadX509KeyPair(h.cert(purpose), h.key(purpose))
		if err != nil {
			return nil, err
		}
		if purpose == join.ForAgent {
			id.certificate = &pair
		}
	}
	return id, nil
}

// save writes the memory last, since load takes it as the sign of a whole identity.
func (h home) save(ca []byte, grant join.Grant, m memory) (*identity, error) {
	files := map[string][]byte{h.serverCA(): ca, h.files().ClientCA: []byte(grant.ClientCA)}
	for _, purpose := range purposes {
		cert := []byte(grant.Certificates[purpose])
		if _, err := pki.ParseCert(cert); err != nil {
			return nil, fmt.Errorf("the server sent no usable %s certificate: %w", purpose, err)
		}
		files[h.cert(purpose)] = cert
	}
	for path, content := range files {
		if err := atomicfile.Write(path, content, 0o600); err != nil {
			return nil, err
		}
	}
	if err := h.remember(m); err != nil {
		return nil, err
	}
	return h.load()
}

func (h home) remember(m memory) error {
	text, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(h.memory(), text, 0o600)
}

// publicKeys makes the keys that are missing.
func (h home) publicKeys() (map[join.Purpose][]byte, error) {
	keys := map[join.Purpose][]byte{}
	for _, purpose := range purposes {
		key, _, err := pki.EnsureKey(h.key(purpose))
		if err != nil {
			return nil, err
		}
		if keys[purpose], err = x509.MarshalPKIXPublicKey(key.Public()); err != nil {
			return nil, err
		}
	}
	return keys, nil
}

// password is stored before it is first sent, so that a crash cannot lock the node out of its name.
func (h home) password() (string, error) {
	path := h.path("node-password")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text = []byte(token.NewPassword() + "\n")
		err = atomicfile.Write(path, text, 0o600)
	}
	return strings.TrimSpace(string(text)), err
}
