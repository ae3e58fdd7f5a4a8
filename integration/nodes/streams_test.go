//go:build linux

package nodes_test

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// checkKubeletStreams runs each kubectl command that goes through a kubelet, on the pods web and shell.
func (c *cluster) checkKubeletStreams(t *testing.T) {
	t.Run("logs -f", func(t *testing.T) {
		follow := c.Host.Start(t, c.KubectlArgs(t, "logs", "-f", "web")...)
		defer follow.Kill(t)
		follow.WaitLog(t, "web is up")
		word := rand.Text()
		c.Kubectl(t, "exec", "web", "--", "wget", "-qO-", "http://127.0.0.1:8080/log/"+word).OK(t)
		follow.WaitLog(t, word)
	})
	t.Run("exec", func(t *testing.T) {
		got := c.Host.RunInput(t, "quiet\n", c.KubectlArgs(t, "exec", "-i", "web", "--", "sh", "-c", "tr a-z A-Z; exit 7")...)
		if got.Stdout != "QUIET\n" || got.Code != 7 {
			t.Errorf("got %q and status %d, want QUIET and 7", got.Output(), got.Code)
		}
	})
	t.Run("attach", func(t *testing.T) {
		// The input stays open, or the attachment would end before the answer.
		word := rand.Text()
		script := `(echo "echo $0 | tr A-Z a-z"; sleep 600) | "$@"`
		attach := c.Host.Start(t, append([]string{"sh", "-c", script, word}, c.KubectlArgs(t, "attach", "-i", "shell")...)...)
		attach.WaitLog(t, strings.ToLower(word))
	})
	t.Run("cp", func(t *testing.T) {
		content := make([]byte, 3<<20)
		_, _ = rand.Read(content)
		sent, back := c.Host.WriteFile(t, "sent", string(content)), filepath.Join(c.Host.Dir, rand.Text())
		c.Kubectl(t, "cp", sent, "web:/tmp/copy").OK(t)
		c.Kubectl(t, "cp", "web:/tmp/copy", back).OK(t)
		if got, err := os.ReadFile(back); err != nil || string(got) != string(content) {
			t.Errorf("%d bytes came back, and not those sent: %v", len(got), err)
		}
	})
	t.Run("port-forward", func(t *testing.T) {
		forward := c.Host.Start(t, c.KubectlArgs(t, "port-forward", "pod/web", ":8080")...)
		defer forward.Kill(t)
		address := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(forward.WaitLog(t, "Forwarding from 127.0.0.1"))
		waitGet(t, c.Host, "http://"+address, "web")
	})
}
