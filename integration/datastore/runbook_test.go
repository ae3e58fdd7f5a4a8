//go:build linux

package datastore

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

// systemctl stands in for systemd, which a lab host lacks. As with the real unit, start returns once the server is ready.
const systemctl = `#!/bin/sh
[ "$2" = postern-server ] || exit 1
alive() { [ -n "$(cat "/proc/$(cat /run/postern.pid)/cmdline")" ]; } 2>/dev/null
case $1 in
start)
	: >/var/log/postern.log
	postern server >>/var/log/postern.log 2>&1 &
	echo $! >/run/postern.pid
	until grep -q 'Postern server is ready' /var/log/postern.log; do
		sleep 0.1
		alive || { cat /var/log/postern.log; exit 1; }
	done ;;
stop)
	if alive; then kill "$(cat /run/postern.pid)"; fi
	while alive; do sleep 0.1; done ;;
esac
`

// runbook returns the commands under each heading of the runbook.
func runbook(t *testing.T) map[string]string {
	blocks := map[string]string{}
	for _, section := range strings.Split(readFile(t, filepath.Join(lab.Checkout(), "docs", "recovery.md")), "\n### ")[1:] {
		heading, _, _ := strings.Cut(section, "\n")
		for _, block := range strings.Split(section, "```sh\n")[1:] {
			commands, _, _ := strings.Cut(block, "```")
			blocks[heading] += commands
		}
	}
	return blocks
}

// installed is a host with Postern in its default places.
func installed(t *testing.T, l *lab.Lab, name, config string) (*lab.Host, *lab.Cluster) {
	h := l.Host(t, name)
	must(t, os.Chmod(h.WriteFile(t, "bin/systemctl", systemctl), 0o700), os.Symlink(lab.Postern.Path(t), filepath.Join(h.Dir, "bin", "postern")))
	h.Env = append(h.Env, "PATH="+filepath.Join(h.Dir, "bin")+":/usr/bin:/bin:"+filepath.Dir(lab.KubeProgram(t, "kubectl")))
	kubeconfig := filepath.Join(h.Dir, "kubeconfig")
	h.WriteFile(t, "/etc/postern/config.yaml", config+fmt.Sprintf(
		"disable-agent: true\ndisable-scheduler: true\ndisable-controller-manager: true\nwrite-kubeconfig: %s\nkube-bin-dir: %s\n",
		kubeconfig, filepath.Dir(lab.KubeProgram(t, "kube-apiserver"))))
	return h, h.Cluster(kubeconfig)
}

func TestTheRunbookWorks(t *testing.T) {
	t.Parallel()
	l, blocks := lab.New(t), runbook(t)
	unused := runbook(t)
	shell := func(h *lab.Host, script string) string {
		t.Helper()
		return h.Run(t, "sh", "-ec", script).OK(t)
	}
	follow := func(h *lab.Host, heading string, variables ...string) {
		t.Helper()
		if blocks[heading] == "" {
			t.Fatalf("the runbook has no commands under %q", heading)
		}
		delete(unused, heading)
		shell(h, strings.Join(append(variables, blocks[heading]), "\n"))
	}
	one, atOne := installed(t, l, "one", "cluster-init: true\ntoken: runbook\n")
	two, atTwo := installed(t, l, "two", "token: runbook\nserver: https://"+one.Address(6443)+"\n")
	shell(one, "systemctl start postern-server")
	shell(two, "systemctl start postern-server")
	createMap(t, atOne, "first")
	follow(one, "Back up")
	backup := strings.TrimSpace(shell(one, "ls /var/lib/backup/*.zip"))
	createMap(t, atOne, "second")

	follow(two, "Replace a server", "LOST=one")
	follow(one, "Rejoin", "SERVER=https://"+two.Address(6443))
	wantMaps(t, atOne, "first second")

	one.PowerOff()
	follow(two, "Reset")
	createMap(t, atTwo, "third")
	wantMaps(t, atTwo, "first second third")

	one.Reboot(t)
	snapshot, token := readFile(t, one.Path(backup)), readFile(t, one.Path("/var/lib/backup/token"))
	follow(two, "Restore", "SNAPSHOT="+two.WriteFile(t, backup, snapshot))
	wantMaps(t, atTwo, "first")
	follow(two, "Undo a restore")
	wantMaps(t, atTwo, "first second third")

	two.PowerOff()
	three, atThree := installed(t, l, "three", "")
	three.WriteFile(t, "/var/lib/backup/token", token)
	follow(three, "Restore on a new host", "SNAPSHOT="+three.WriteFile(t, backup, snapshot))
	wantMaps(t, atThree, "first")
	if len(unused) > 0 {
		t.Fatalf("the runbook has commands that no test runs: %v", unused)
	}
}
