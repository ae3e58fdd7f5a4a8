//go:build linux

package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// The images that every [Lab.NodeHost] has. The first two bear the names that Postern asks for.
const (
	pauseImage   = "registry.k8s.io/pause:3.10"
	coreDNSImage = "registry.k8s.io/coredns/coredns:v1.12.1"
	// BusyboxImage sleeps unless it is given a command, and has sh, httpd, wget, nslookup, tar and the like.
	BusyboxImage = "lab.test/busybox:1"
)

var debianPackages = []string{
	"busybox-static", "conntrack", "containerd", "containernetworking-plugins", "iproute2", "iptables", "nftables", "runc",
}

// NodeTools is what [Lab.NodeHost] needs: containerd, runc, the CNI plugins and
// iptables, unpacked in the cache and not installed, and the base images.
var NodeTools = &Need{name: "the tools that run pods", optional: true, prepare: func(string) (string, error) {
	if os.Geteuid() != 0 {
		return "", errors.New("real pods need root")
	}
	return Cached("node-tools-"+digest(fmt.Sprint(debianPackages, pauseImage, coreDNSImage, BusyboxImage)), fillNodeTools)
}}

// NodeHost adds a host that can run a real kubelet and real pods. It needs root, and [NodeTools] passed to [Main].
func (l *Lab) NodeHost(t T, name string) *Host {
	t.Helper()
	return l.newHost(name, l.nextNumber()).bootForPods(t)
}

func (h *Host) bootForPods(t T) *Host {
	t.Helper()
	tools := NodeTools.Path(t)
	h.tools = tools
	h.boot(t)
	images, err := filepath.Glob(filepath.Join(tools, "*.tar"))
	must(t, "listing images", err)
	for _, image := range images {
		must(t, "giving "+h.Name+" an image", linkOrCopy(image, filepath.Join(h.imageDir(), filepath.Base(image))))
	}
	return h
}

// AddImage gives a [Lab.NodeHost] an image, which postern imports when it next starts. The
// image holds busybox, and the program, under its own name in /, as the entry point.
func (h *Host) AddImage(t T, name, program string) {
	t.Helper()
	image := image{name: name, busybox: busyboxIn(NodeTools.Path(t)), program: program}
	must(t, "making image "+name, image.write(h.imageDir()))
}

func (h *Host) imageDir() string { return filepath.Join(h.DataDir, "agent", "images") }

func busyboxIn(tools string) string { return filepath.Join(tools, "usr/bin/busybox") }

func fillNodeTools(dir string) error {
	obtain := unpackDebianPackages
	if _, err := exec.LookPath("apt-get"); err != nil {
		obtain = useInstalledTools
	}
	if err := obtain(dir); err != nil {
		return err
	}
	coreDNS, err := fetchCoreDNS()
	if err != nil {
		return err
	}
	busybox, sleep := busyboxIn(dir), []string{"sh", "-c", "trap exit TERM INT; while :; do sleep 3600 & wait; done"}
	return errors.Join(
		image{name: pauseImage, busybox: busybox, command: sleep}.write(dir),
		image{name: BusyboxImage, busybox: busybox, command: sleep}.write(dir),
		image{name: coreDNSImage, busybox: busybox, program: coreDNS}.write(dir))
}

// unpackScript keeps apt's state in the working directory, so the machine stays as it was.
const unpackScript = `
mkdir -p apt/lists/partial apt/archives/partial usr/bin usr/sbin usr/lib
apt="apt-get -qq -o Dir::State::lists=$PWD/apt/lists -o Dir::Cache=$PWD/apt -o Debug::NoLocking=true -o APT::Sandbox::User=root -o Acquire::Retries=3"
$apt update
$apt install --yes --download-only --reinstall --no-install-recommends "$@"
ln -s usr/bin usr/sbin usr/lib .
for deb in apt/archives/*.deb; do dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink; done
for name in iptables ip6tables; do
	for suffix in "" -save -restore; do ln -sf xtables-nft-multi "usr/sbin/$name$suffix"; done
done
rm -r apt`

func unpackDebianPackages(dir string) error {
	cmd := exec.Command("sh", append([]string{"-e", "-s"}, debianPackages...)...)
	cmd.Dir, cmd.Stdin = dir, strings.NewReader(unpackScript)
	return runTool(cmd)
}

func useInstalledTools(dir string) error {
	_, noContainerd := exec.LookPath("containerd")
	busybox, noBusybox := exec.LookPath("busybox")
	if err := errors.Join(noContainerd, noBusybox); err != nil {
		return fmt.Errorf("%w; install this system's equivalents of Debian's %s", err, strings.Join(debianPackages, ", "))
	}
	return linkOrCopy(busybox, busyboxIn(dir))
}

// fetchCoreDNS prefers a download of seconds to a build of minutes.
func fetchCoreDNS() (string, error) {
	if _, err := exec.LookPath("micromamba"); err == nil {
		return fetchConda("coredns", "coredns")
	}
	const version = "v1.12.1"
	dir, err := Cached("coredns-"+version, func(dir string) error {
		install := exec.Command("go", "install", "-ldflags=-s -w", "github.com/coredns/coredns@"+version)
		install.Env = append(os.Environ(), "GOBIN="+dir, "CGO_ENABLED=0")
		return runTool(install)
	})
	return filepath.Join(dir, "coredns"), err
}
