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
	"slices"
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

// identityDir is the directory that holds a node's identity.
type identityDir string

var purposes = []join.Purpose{join.ForAgent, join.ForKubeletClient, join.ForKubeletServing, join.ForKubeProxy}

func (d identityDir) path(name string) string    { return filepath.Join(string(d), name) }
func (d identityDir) cert(p join.Purpose) string { return d.path(string(p) + ".crt") }
func (d identityDir) key(p join.Purpose) string  { return d.path(string(p) + ".key") }
func (d identityDir) serverCA() string           { return d.path("server-ca.crt") }
func (d identityDir) clusterFile() string        { return d.path("cluster.json") }

func (d identityDir) files() Files {
	return Files{
		KubeletKubeconfig: d.path("kubelet.kubeconfig"), KubeProxyKubeconfig: d.path("kube-proxy.kubeconfig"),
		KubeletCert: d.cert(join.ForKubeletServing), KubeletKey: d.key(join.ForKubeletServing),
		ClientCA: d.path("client-ca.crt"),
	}
}

// storedCluster is what a node keeps of its cluster, so that it can start while its first server is down.
type storedCluster struct {
	Cluster join.Cluster `json:"cluster"`
	// Entry is the server that last answered a join.
	Entry join.Server `json:"entry"`
	// Servers holds the live ones first, and then some that were.
	Servers []join.Server `json:"servers"`
	// Pins and CAStep are those of the latest join.Grant.
	Pins   []string `json:"pins,omitempty"`
	CAStep pki.Step `json:"caStep,omitempty"`
}

// identity is a node's membership of a cluster. It is replaced, never changed.
type identity struct {
	storedCluster
	ca          []byte
	certificate *tls.Certificate
}

// fits reports whether the token may be this cluster's. Its pin may be from before a rotation of the CAs.
func (id *identity) fits(t token.Token) bool {
	return t.CAHash == "" || t.CAHash == token.HashCA(id.ca) || slices.Contains(id.Pins, t.CAHash)
}

func (d identityDir) load() (*identity, error) {
	id := &identity{}
	text, err := os.ReadFile(d.clusterFile())
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &id.storedCluster); err != nil {
		return nil, fmt.Errorf("%s: %w", d.clusterFile(), err)
	}
	if id.ca, err = os.ReadFile(d.serverCA()); err != nil {
		return nil, err
	}
	for _, purpose := range purposes {
		pair, err := tls.LoadX509KeyPair(d.cert(purpose), d.key(purpose))
		if err != nil {
			return nil, err
		}
		if purpose == join.ForAgent {
			id.certificate = &pair
		}
	}
	return id, nil
}

// save writes the cluster file last, since load takes it as the sign of a whole identity.
func (d identityDir) save(ca []byte, grant join.Grant, m storedCluster) (*identity, error) {
	files := map[string][]byte{d.serverCA(): ca, d.files().ClientCA: []byte(grant.ClientCA)}
	for _, purpose := range purposes {
		cert := []byte(grant.Certificates[purpose])
		if _, err := pki.ParseCert(cert); err != nil {
			return nil, fmt.Errorf("the server sent no usable %s certificate: %w", purpose, err)
		}
		files[d.cert(purpose)] = cert
	}
	for path, content := range files {
		if err := atomicfile.Write(path, content, 0o600); err != nil {
			return nil, err
		}
	}
	if err := d.storeCluster(m); err != nil {
		return nil, err
	}
	return d.load()
}

func (d identityDir) storeCluster(m storedCluster) error {
	text, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(d.clusterFile(), text, 0o600)
}

// publicKeys makes the keys that are missing.
func (d identityDir) publicKeys() (map[join.Purpose][]byte, error) {
	keys := map[join.Purpose][]byte{}
	for _, purpose := range purposes {
		key, _, err := pki.EnsureKey(d.key(purpose))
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
func (d identityDir) password() (string, error) {
	path := d.path("node-password")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text = []byte(token.NewPassword() + "\n")
		err = atomicfile.Write(path, text, 0o600)
	}
	return strings.TrimSpace(string(text)), err
}
