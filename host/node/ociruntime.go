//go:build linux

package node

import (
	"fmt"
	"os/exec"
)

// An ociRuntime is what containerd runs a pod with.
type ociRuntime struct {
	Name, Type string
	// Program takes runc's place under runc's shim. It is empty for a runtime with a shim of its own.
	Program string
}

// runcLike holds the program of each runtime that has runc's command line.
var runcLike = map[string]string{"crun": "crun", "nvidia": "nvidia-container-runtime", "nvidia-cdi": "nvidia-container-runtime.cdi"}

// findOCIRuntime returns the zero value for runc, which is always configured.
func findOCIRuntime(name string) (ociRuntime, error) {
	if name == "runc" {
		return ociRuntime{}, nil
	}
	if program, ok := runcLike[name]; ok {
		path, err := exec.LookPath(program)
		if err != nil {
			return ociRuntime{}, fmt.Errorf("default-runtime %s needs the program %s on PATH: install it", name, program)
		}
		return ociRuntime{Name: name, Type: "io.containerd.runc.v2", Program: path}, nil
	}
	for _, version := range []string{"v2", "v1"} {
		if _, err := exec.LookPath("containerd-shim-" + name + "-" + version); err == nil {
			return ociRuntime{Name: name, Type: "io.containerd." + name + "." + version}, nil
		}
	}
	return ociRuntime{}, fmt.Errorf("default-runtime %s needs containerd-shim-%[1]s-v1 or -v2 on PATH: install it, or choose runc, crun or nvidia", name)
}
