//go:build linux

package node

import (
	"os"
	"path/filepath"

	"github.com/postern-project/postern/host/datadir"
)

// PodFiles returns the directories and logs of the pods of a data directory's node. A machine has one place
// for those, so they are known to be that node's only from its start until KillAll, a reboot or another's start.
// Otherwise unsure names the places that may hold some.
func PodFiles(dir datadir.Dir) (own, unsure []string) {
	const podLogs, containerLogs = "/var/log/pods", "/var/log/containers"
	l := newLayout(dir)
	record, err := l.readRecord()
	if err != nil || !l.isCurrent() {
		if exists(l.etc("kubelet.json")) {
			unsure = []string{kubeletRoot, podLogs}
		}
		return nil, unsure
	}
	pods, _ := os.ReadDir(filepath.Join(record.KubeletRoot, "pods"))
	logs := map[string]bool{}
	for _, pod := range pods {
		own = append(own, filepath.Join(record.KubeletRoot, "pods", pod.Name()))
		found, _ := filepath.Glob(filepath.Join(podLogs, "*_"+pod.Name()))
		for _, path := range found {
			own, logs[path] = append(own, path), true
		}
	}
	links, _ := filepath.Glob(filepath.Join(containerLogs, "*.log"))
	for _, link := range links {
		if target, _ := os.Readlink(link); logs[filepath.Dir(filepath.Dir(target))] {
			own = append(own, link)
		}
	}
	return own, nil
}
