//go:build linux

package nodes_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

// TestGettingStartedGuideEndsInAWorkload types in the guide from its second
// step on. The lab stands in for the archive, systemd, apt and the registry.
func TestGettingStartedGuideEndsInAWorkload(t *testing.T) {
	t.Parallel()
	text, err := os.ReadFile(filepath.Join(lab.Checkout(), "docs", "getting-started.md"))
	if err != nil {
		t.Fatal(err)
	}
	l := lab.New(t)
	server, edge := l.NodeHost(t, "server"), l.NodeHost(t, "edge")
	edge.CutOff(t)
	edge.AddImage(t, "docker.io/"+string(regexp.MustCompile(`--image=(\S+)`).FindSubmatch(text)[1]), workload.Path(t))
	for _, h := range []*lab.Host{server, edge} {
		h.Run(t, "sh", "-ec", `mkdir -p /usr/local/libexec /var/lib/postern/agent; cp "$0" /usr/local/bin/postern
			ln -sfn "$1" /usr/local/libexec/postern; ln -s "$2/agent/images" /var/lib/postern/agent/images`,
			lab.Postern.Path(t), filepath.Dir(lab.KubeProgram(t, "kubectl")), h.DataDir).OK(t)
	}

	steps := regexp.MustCompile(`(?m)^## \d\. `).Split(string(text), -1)[2:]
	var exports, printed string
	for i, h := range []*lab.Host{server, edge, server} {
		for _, block := range regexp.MustCompile("(?s)```(\\w+)\n(.*?)```").FindAllStringSubmatch(steps[i], -1) {
			if block[1] == "yaml" {
				h.WriteFile(t, "/etc/postern/config.yaml", block[2])
				continue
			}
			for line := range strings.SplitSeq(strings.TrimSpace(block[2]), "\n") {
				role, starts := strings.CutPrefix(line, "systemctl enable --now postern-")
				switch {
				case starts:
					h.Start(t, "/usr/local/bin/postern", role).WaitLog(t, "Postern "+role+" is ready")
				case strings.HasPrefix(line, "export "):
					exports += line + "\n"
				case strings.HasPrefix(line, "apt-get "):
				case strings.HasSuffix(line, "/agent-token"):
					edge.WriteFile(t, "/etc/postern/agent-token", h.Run(t, "sh", "-c", line).OK(t))
				default:
					// A Service's endpoints trail its pods by less than a person takes to type.
					lab.Eventually(t, line, func() error {
						result := h.Run(t, "sh", "-ec", exports+line)
						printed += result.Stdout
						return result.Err()
					})
				}
			}
		}
	}
	if !regexp.MustCompile(`(?s) is up\n(web-\S+\n){2}.*edge`).MatchString(printed) {
		t.Errorf("want the pod's log, its name twice and its route, in:\n%s", printed)
	}
}
