//go:build linux

package main

import (
	"os/exec"
	"strings"
	"testing"
)

// Whatever is linked is initialised, and so becomes resident.
var unwanted = map[string]string{
	"k8s.io/api/":                 "read the API with host/internal/kubeapi",
	"k8s.io/client-go/kubernetes": "read the API with host/internal/kubeapi",
	"k8s.io/client-go/discovery":  "read the API with host/internal/kubeapi",
	"go.etcd.io/":                 "import host/join/protocol, not host/join",
	"google.golang.org/grpc":      "that is for servers and whole nodes",
	"github.com/tetratelabs/":     "only servers run policies",
	"github.com/minio/":           "only servers take snapshots",
	"github.com/miekg/dns":        "node-autonomy is wired in by host/agent/autonomous",
	"golang.zx2c4.com/":           "the pod network is for whole nodes",
}

func TestItLinksNothingOfAServerOrAWholeNode(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".").Output()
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
