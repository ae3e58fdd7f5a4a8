//go:build linux

package node

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/datadir"
)

const (
	runRoot = "/run/postern"
	// currentLink names the run directory of the node that started last, and so
	// owns what a machine has only one of: links, rules and the kubelet's directory.
	currentLink = runRoot + "/node"
	// systemCNIDir is where other runtimes and other CNIs keep their networks.
	systemCNIDir = "/etc/cni/net.d"
	cniFileName  = "10-postern.conflist"
	// kubeletRoot does not follow data-dir: CSI drivers and device plugins expect it here.
	kubeletRoot = "/var/lib/kubelet"
)

// layout names a node's files.
type layout struct {
	data datadir.Dir
	// run holds what lasts until a reboot. Its name is short, for the sake of
	// sockets, and follows from the data directory, so killall finds that one's pods alone.
	run string
}

func newLayout(data datadir.Dir) layout {
	path := string(data)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	sum := sha256.Sum256([]byte(path))
	return layout{data: data, run: filepath.Join(runRoot, hex.EncodeToString(sum[:4]))}
}

func (l layout) etc(name string) string   { return l.data.Path("agent", "etc", name) }
func (l layout) containerdConfig() string { return l.etc("containerd.toml") }
func (l layout) containerdRoot() string   { return l.data.Path("agent", "containerd") }
func (l layout) containerdState() string  { return filepath.Join(l.run, "containerd") }
func (l layout) containerdSocket() string { return filepath.Join(l.run, "containerd.sock") }
func (l layout) nriSocket() string        { return filepath.Join(l.run, "nri.sock") }
func (l layout) hostsDir() string         { return filepath.Join(l.run, "certs.d") }
func (l layout) leases() string           { return filepath.Join(l.run, "leases") }
func (l layout) recordFile() string       { return filepath.Join(l.run, "footprint.json") }

// A runRecord is what a running node uses outside its own directories. killall
// goes by it, not by a configuration that may have changed or been flags.
type runRecord struct {
	// RuntimeSocket is empty for our own containerd.
	RuntimeSocket string `json:"runtimeSocket,omitempty"`
	KubeletRoot   string `json:"kubeletRoot"`
	// KubeProxy is the program, or empty if none ran.
	KubeProxy string `json:"kubeProxy,omitempty"`
}

// register records that this data directory is the machine's node.
func (l layout) register(f runRecord) error {
	text, err := json.Marshal(f)
	if err != nil {
		return err
	}
	// Pods in user namespaces must be able to pass through to their root file systems.
	if err := os.MkdirAll(l.run, 0o711); err != nil {
		return err
	}
	if err := atomicfile.Write(l.recordFile(), text, 0o600); err != nil {
		return err
	}
	if err := os.Remove(currentLink); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.Symlink(filepath.Base(l.run), currentLink)
}

func (l layout) isCurrent() bool {
	target, _ := os.Readlink(currentLink)
	return target == filepath.Base(l.run)
}

func (l layout) readRecord() (runRecord, error) {
	var f runRecord
	text, err := os.ReadFile(l.recordFile())
	if err != nil {
		return f, err
	}
	if err := json.Unmarshal(text, &f); err != nil {
		return f, fmt.Errorf("read %s: %w", l.recordFile(), err)
	}
	return f, nil
}
