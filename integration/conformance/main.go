//go:build linux

// Command conformance runs Kubernetes' own specs against Postern in the lab. `make conformance` builds what it needs.
package main

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/postern-project/postern/integration/lab"
)

var (
	programs  = flag.String("programs", "", "the directory with e2e.test, ginkgo, agnhost and agnhost's certificate")
	onlySuite = flag.String("suite", "", "run only this suite")
	focus     = flag.String("focus", "", "run the conformance specs that match this, in the place of a suite's own")
)

// A suite is some of the specs that are labelled Conformance, and the cluster to run them on.
type suite struct {
	name  string
	specs []string
	start func(lab.T) (server *lab.Server, nodes []*lab.Host)
}

var suites = []suite{
	{"tunnel", []string{"AdmissionWebhook", "CustomResourceConversionWebhook", "Proxy version v1", `sig-auth\] ServiceAccounts`, "over websockets"}, startCutOffNodes},
	{"shops", []string{
		`sig-network\] DNS`, "Networking Granular Checks",
		"Services should (serve|provide secure|be able to create a functioning|be able to change the type)",
	}, startTwoShops},
}

func main() {
	flag.Parse()
	lab.Program(func(t lab.T) {
		chosen := slices.DeleteFunc(suites, func(s suite) bool { return *onlySuite != "" && s.name != *onlySuite })
		if len(chosen) == 0 {
			t.Fatalf("there is no suite named %q", *onlySuite)
		}
		for _, s := range chosen {
			s.run(t)
		}
	}, lab.NodeTools, networkTools)
}

func (s suite) run(t lab.T) {
	t.Logf("=== Suite %s", s.name)
	server, nodes := s.start(t)
	for _, h := range nodes {
		server.WaitKubectl(t, "", "wait", "--for=condition=Ready", "--timeout=10s", "node/"+h.Name)
	}
	server.WaitKubectl(t, "", "--namespace=kube-system", "rollout", "status", "deployment/coredns", "--timeout=10s")
	if *focus != "" {
		s.specs = []string{*focus}
	}
	ginkgo := exec.CommandContext(t.Context(), filepath.Join(*programs, "ginkgo"), "--procs=4", "--no-color", "--silence-skips", "--fail-on-empty",
		"--label-filter=Conformance", "--focus="+strings.Join(s.specs, "|"), filepath.Join(*programs, "e2e.test"),
		"--", "--kubeconfig="+server.Kubeconfig, "--kubectl-path="+lab.KubeProgram(t, "kubectl"), "--disable-log-dump")
	ginkgo.Stdout, ginkgo.Stderr = os.Stdout, os.Stderr
	err := server.Host.StartCommand(ginkgo)
	if err == nil {
		err = ginkgo.Wait()
	}
	if err != nil {
		t.Fatalf("suite %s: %v", s.name, err)
	}
	// The lab lasts as long as the program, and would slow the next suite.
	for _, h := range append(nodes, server.Host) {
		h.PowerOff()
	}
}
