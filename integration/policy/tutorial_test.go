//go:build linux

package policy

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/integration/lab"
)

var codeBlock = regexp.MustCompile("(?s)```(\\w+)\n(.*?)```")

// followTutorial types the tutorial's sh blocks on the server's host, which has
// no way out. A go block is saved as main.go. A text block is what the block
// before it must come to print, with ... for any text.
func followTutorial(t *testing.T, c *cluster) {
	_, tutorial, _ := strings.Cut(string(read(t, lab.Checkout(), "docs", "policies.md")), "\n## Tutorial\n")
	tutorial, _, _ = strings.Cut(tutorial, "\n## ")

	home, bin := filepath.Join(c.Host.Dir, "home"), filepath.Join(c.Host.Dir, "bin")
	must(t, os.Mkdir(home, 0o755))
	must(t, os.Mkdir(bin, 0o755))
	must(t, os.Symlink(lab.Postern.Path(t), filepath.Join(bin, "postern")))
	must(t, os.Symlink(lab.KubeProgram(t, "kubectl"), filepath.Join(bin, "kubectl")))
	must(t, os.Symlink("/usr/bin/env", filepath.Join(bin, "sudo")))
	must(t, os.Symlink(cosignProgram.Path(t), filepath.Join(bin, "cosign")))
	// The server has another ID on its host.
	pid := regexp.MustCompile(`(?m)^NSpid:.*\s(\d+)$`).FindSubmatch(read(t, fmt.Sprintf("/proc/%d/status", c.PID())))[1]
	must(t, os.WriteFile(filepath.Join(bin, "systemctl"), fmt.Appendf(nil, "#!/bin/sh\n[ \"$*\" = 'reload postern-server' ] && kill -HUP %s\n", pid), 0o755))
	c.startRegistry(t)
	env := append([]string{"env", "COSIGN_PASSWORD=", "HOME=" + c.Host.Dir, "KUBECONFIG=" + c.Kubeconfig, "POSTERN_DATA_DIR=" + c.Host.DataDir}, strings.Split(goEnvironment.Path(t), "\n")...)
	dirFile := c.Host.WriteFile(t, "working-directory", home)
	run := func(script string) lab.Result {
		return c.Host.Run(t, append(env, "sh", "-ec", `PATH="$1:$PATH"; cd "$(cat "$2")"; `+script+`printf %s "$PWD" >"$2"`, "sh", bin, dirFile)...)
	}

	blocks, printed := codeBlock.FindAllStringSubmatch(tutorial, -1), ""
	for i, block := range blocks {
		switch kind, text := block[1], block[2]; {
		case kind == "go":
			must(t, os.WriteFile(filepath.Join(string(read(t, dirFile)), "main.go"), []byte(text), 0o644))
		case kind == "sh" && i+1 < len(blocks) && blocks[i+1][1] == "text":
			want := regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(squeeze(blocks[i+1][2])), `\.\.\.`, ".*"))
			lab.Eventually(t, text, func() error {
				if printed = squeeze(run(text).Output()); !want.MatchString(printed) {
					return fmt.Errorf("it printed %s", printed)
				}
				return nil
			})
		case kind == "sh":
			run(text).OK(t)
		}
	}
	contains(t, printed, "403", "policy no-ssh denied")
	if s := c.list(t)["no-ssh"]; s.State != policy.StateActive || !strings.HasPrefix(s.From, "oci://") {
		t.Errorf("in the end: %+v", s)
	}
}

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }
