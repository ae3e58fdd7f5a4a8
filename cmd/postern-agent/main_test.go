//go:build linux

package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

// Whatever is linked is initialised, and so becomes resident.
var unwanted = map[string]string{
	"k8s.io/api/":                 "read the API with host/internal/kubeapi",
	"k8s.io/client-go/kubernetes": "read the API with host/internal/kubeapi",
	"k8s.io/client-go/discovery":  "read the API with host/internal/kubeapi",
	"go.etcd.io/":                 "start a server's file in host/join with //go:build !tunnelonly",
	"google.golang.org/grpc":      "that is for servers and whole nodes",
	"github.com/tetratelabs/":     "only servers run policies",
	"github.com/minio/":           "only servers take snapshots",
	"github.com/miekg/dns":        "node-autonomy is wired in by host/agent/autonomous",
	"golang.zx2c4.com/":           "the pod network is for whole nodes",
}

func TestItLinksNothingOfAServerOrAWholeNode(t *testing.T) {
	// -export has it compile, which nothing else in the unit tests does under this tag.
	list := exec.Command("go", "list", "-tags=tunnelonly", "-export", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".")
	list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	out, err := list.Output()
	if err != nil || !strings.Contains(string(out), "/host/tunnel ") {
		t.Fatalf("go list: %v\n%s", err, out)
	}
	cure := func(path string) string {
		for prefix, cure := range unwanted {
			if strings.HasPrefix(path, prefix) && path != "k8s.io/api/core/v1" {
				return cure
			}
		}
		return ""
	}
	for line := range strings.Lines(string(out)) {
		paths := strings.Fields(line)
		for _, imported := range paths[1:] {
			if cure(imported) != "" && cure(paths[0]) == "" {
				t.Errorf("%s imports %s; %s", paths[0], imported, cure(imported))
			}
		}
	}
}
