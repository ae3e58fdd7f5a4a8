//go:build linux

package main

import (
	"maps"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/postern-project/postern/integration/lab"
)

var networkTools = lab.DebianTree("bash", "bind9-dnsutils", "curl", "libc-bin", "netcat-openbsd")

// images stand in for those that the specs would pull, under the names in Kubernetes' test/utils/image.
func images(t lab.T) []lab.Image {
	const registry = "registry.k8s.io/e2e-test-images/"
	sleep := []string{"sh", "-c", "trap exit TERM INT; while :; do sleep 3600 & wait; done"}
	tools := toolFiles(t)
	agnhost := maps.Clone(tools)
	for _, name := range []string{"localhost.crt", "localhost.key"} {
		agnhost["/"+name] = filepath.Join(*programs, name)
	}
	return []lab.Image{
		{Name: registry + "agnhost:2.56", Program: filepath.Join(*programs, "agnhost"), Command: []string{"pause"}, Files: agnhost},
		{Name: registry + "jessie-dnsutils:1.7", Command: sleep, Files: tools},
		{Name: registry + "busybox:1.37.0-1", Command: []string{"sh"}},
		{Name: "registry.k8s.io/pause:3.10.1", Command: sleep},
	}
}

// toolFiles lists the programs that the specs run in pods, and their libraries.
// The shell is bash, since busybox's would prefer its own nc and nslookup.
func toolFiles(t lab.T) map[string]string {
	root := networkTools.Path(t)
	libraries, _ := filepath.Glob(filepath.Join(root, "usr/lib/*-linux-gnu")) // the pattern is valid
	files := map[string]string{}
	for name, program := range map[string]string{
		"sh": "bash", "bash": "bash", "curl": "curl", "dig": "dig", "getent": "getent", "nc": "nc.openbsd", "nslookup": "nslookup",
	} {
		files["/bin/"+name] = filepath.Join(root, "usr/bin", program)
		ldd := exec.Command("ldd", files["/bin/"+name])
		ldd.Env = append(ldd.Environ(), "LD_LIBRARY_PATH="+strings.Join(libraries, ":"))
		listed, err := ldd.Output()
		if err != nil {
			t.Fatalf("listing the libraries of %s: %v", program, err)
		}
		for word := range strings.FieldsSeq(string(listed)) {
			if filepath.IsAbs(word) {
				files[strings.TrimPrefix(word, root)] = word
			}
		}
	}
	return files
}
