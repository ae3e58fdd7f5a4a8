//go:build linux

package node

import (
	"slices"
	"strings"
)

// A need is a group of programs that one package brings.
type need int

const (
	needContainerd need = iota
	needRunc
	needCNI
	needIPTables
	needMount
)

// A distribution says how to install each need.
type distribution struct {
	ids      []string // as in ID and ID_LIKE of os-release
	install  string
	packages map[need]string
}

var distributions = []distribution{
	{[]string{"debian", "ubuntu"}, "apt-get install -y", map[need]string{
		needContainerd: "containerd", needRunc: "runc", needCNI: "containernetworking-plugins", needIPTables: "iptables", needMount: "mount"}},
	{[]string{"fedora", "rhel", "centos"}, "dnf install -y", map[need]string{
		needContainerd: "containerd", needRunc: "runc", needCNI: "containernetworking-plugins", needIPTables: "iptables-nft", needMount: "util-linux"}},
	{[]string{"suse", "opensuse"}, "zypper install -y", map[need]string{
		needContainerd: "containerd containerd-ctr", needRunc: "runc", needCNI: "cni-plugins", needIPTables: "iptables", needMount: "util-linux"}},
	{[]string{"alpine"}, "apk add", map[need]string{
		needContainerd: "containerd containerd-ctr", needRunc: "runc", needCNI: "cni-plugins", needIPTables: "iptables", needMount: "util-linux"}},
	{[]string{"arch"}, "pacman -S", map[need]string{
		needContainerd: "containerd", needRunc: "runc", needCNI: "cni-plugins", needIPTables: "iptables-nft", needMount: "util-linux"}},
}

// installCommand returns the command that installs needs on the system that osRelease describes.
func installCommand(osRelease string, needs []need) string {
	var ids []string
	for line := range strings.Lines(osRelease) {
		if key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key == "ID" || key == "ID_LIKE" {
			ids = append(ids, strings.Fields(strings.Trim(value, `"'`))...)
		}
	}
	i := slices.IndexFunc(distributions, func(d distribution) bool {
		return slices.ContainsFunc(d.ids, func(id string) bool { return slices.Contains(ids, id) })
	})
	d := distributions[max(i, 0)]
	words := []string{d.install}
	for _, n := range slices.Compact(slices.Sorted(slices.Values(needs))) {
		words = append(words, d.packages[n])
	}
	if i < 0 {
		words = append(words, "(or your system's equivalent)")
	}
	return strings.Join(words, " ")
}
