package pki

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/client-go/util/keyutil"

	"github.com/postern-project/postern/host/atomicfile"
)

// ServerCAFile is the Bundle's entry that a full token pins.
const ServerCAFile = serverCAName + ".crt"

const (
	serverCAName   = "server-ca"
	agentCAName    = "agent-ca"
	serviceKeyFile = "service.key"
	// unfinishedFile marks a Bundle that is being written, so that a crash cannot leave a mix that looks whole.
	unfinishedFile = "unfinished"
)

// Authorities are a cluster's roots of trust. Each has one job, so that a
// certificate from one is worth nothing where another is asked for.
type Authorities struct {
	Server        *CA // serving certificates of the API server and the supervisor
	Client        *CA // clients of the API server and of kubelets
	RequestHeader *CA // the API server, towards aggregated APIs
	NodeServing   *CA // kubelets, whose names the nodes choose
	Agent         *CA // nodes, towards the supervisor and the tunnel
	EtcdServer    *CA // etcd and its clients
	EtcdPeer      *CA // etcd members, towards each other
	// ServiceKeyFile signs service-account tokens.
	ServiceKeyFile string
}

type slot struct {
	name string
	ca   **CA
}

func (a *Authorities) slots() []slot {
	return []slot{
		{serverCAName, &a.Server},
		{"client-ca", &a.Client},
		{"request-header-ca", &a.RequestHeader},
		{"node-serving-ca", &a.NodeServing},
		{agentCAName, &a.Agent},
		{"etcd/server-ca", &a.EtcdServer},
		{"etcd/peer-ca", &a.EtcdPeer},
	}
}

// Bundle is all that servers must share: file name, relative to the TLS directory, to PEM content.
type Bundle map[string][]byte

// BundleFiles names the keys and certificates in a Bundle.
func BundleFiles() []string {
	files := []string{serviceKeyFile}
	for _, s := range new(Authorities).slots() {
		files = append(files, s.name+".crt", s.name+".key")
	}
	return files
}

// NewBundle makes the keys of a new cluster.
func NewBundle() (Bundle, error) {
	b := Bundle{}
	var err error
	for _, s := range new(Authorities).slots() {
		if b[s.name+".crt"], b[s.name+".key"], err = newCA(strings.ReplaceAll(s.name, "/", "-")); err != nil {
			return nil, err
		}
	}
	if b[serviceKeyFile], err = newServiceKey(); err != nil {
		return nil, err
	}
	return b, nil
}

// ReadBundle reads the Bundle in dir. The error is fs.ErrNotExist only if there is
// none at all, or writing it was cut short; one with a file lost is damaged.
func ReadBundle(dir string) (Bundle, error) {
	if _, err := os.Stat(filepath.Join(dir, unfinishedFile)); err == nil {
		return nil, fmt.Errorf("the CA keys in %s were not written to the end: %w", dir, fs.ErrNotExist)
	}
	b := Bundle{}
	for _, name := range append(BundleFiles(), rotationFile) {
		content, err := os.ReadFile(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		b[name] = content
	}
	if len(b) == 0 {
		return nil, fmt.Errorf("no CA keys in %s: %w", dir, fs.ErrNotExist)
	}
	if err := b.Validate(); err != nil {
		return nil, fmt.Errorf("the CA keys in %s are damaged: %w; copy them from another server, or restore a snapshot", dir, err)
	}
	return b, nil
}

// Validate checks that every file is there and that each key fits its certificate.
func (b Bundle) Validate() error {
	_, err := b.authorities("")
	return err
}

// Equal reports whether both hold the same keys.
func (b Bundle) Equal(other Bundle) bool {
	for _, name := range append(BundleFiles(), rotationFile) {
		if !bytes.Equal(b[name], other[name]) {
			return false
		}
	}
	return true
}

// Write stores a valid Bundle in dir. Entries under other names are ignored.
func (b Bundle) Write(dir string) error {
	if err := b.Validate(); err != nil {
		return fmt.Errorf("the CA keys are damaged: %w", err)
	}
	marker := filepath.Join(dir, unfinishedFile)
	if err := atomicfile.Write(marker, nil, 0o600); err != nil {
		return err
	}
	for _, name := range BundleFiles() {
		if err := atomicfile.Write(filepath.Join(dir, name), b[name], 0o600); err != nil {
			return err
		}
	}
	if err := b.writeRotation(filepath.Join(dir, rotationFile)); err != nil {
		return err
	}
	if err := os.Remove(marker); err != nil {
		return err
	}
	return atomicfile.SyncDir(dir)
}

func (b Bundle) writeRotation(path string) error {
	if text, rotated := b[rotationFile]; rotated {
		return atomicfile.Write(path, text, 0o600)
	}
	return os.RemoveAll(path)
}

// Open loads the authorities that Bundle.Write stored in dir.
func Open(dir string) (*Authorities, error) {
	b, err := ReadBundle(dir)
	if err != nil {
		return nil, err
	}
	return b.authorities(dir)
}

func (b Bundle) authorities(dir string) (*Authorities, error) {
	for _, name := range BundleFiles() {
		if len(b[name]) == 0 {
			return nil, fmt.Errorf("%s is missing or empty", name)
		}
	}
	if _, err := ParseKey(b[serviceKeyFile]); err != nil {
		return nil, fmt.Errorf("%s: %w", serviceKeyFile, err)
	}
	r, err := b.rotation()
	if err != nil {
		return nil, err
	}
	a := &Authorities{ServiceKeyFile: filepath.Join(dir, serviceKeyFile)}
	for _, s := range a.slots() {
		ca, err := parseCA(s.name, b[s.name+".crt"], b[s.name+".key"])
		if err != nil {
			return nil, err
		}
		ca.CertFile, ca.KeyFile = filepath.Join(dir, s.name+".crt"), filepath.Join(dir, s.name+".key")
		addFirst(ca.pool, r.Old[s.name+".crt"])
		addFirst(ca.pool, r.New[s.name+".crt"])
		ca.rotation, *s.ca = r, ca
	}
	a.Server.chain = bytes.Join(r.Cross, nil)
	return a, nil
}

// newServiceKey uses RSA, since outside verifiers of service-account tokens often take RS256 alone.
func newServiceKey() ([]byte, error) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return nil, err
	}
	return keyutil.MarshalPrivateKeyToPEM(key)
}
