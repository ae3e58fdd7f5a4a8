//go:build linux

package operate

import (
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func TestAProcessThatWaitsIsAliveButNotReady(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	away := "--server=" + l.Host(t, "away").Address(6443)
	for role, args := range map[string][]string{"server": {"--disable-agent"}, "agent": {"--disable-kubelet"}} {
		h := l.Host(t, role)
		line := append([]string{lab.Postern.Path(t), role, away, "--token=x", "--metrics-address=127.0.0.1:9654"}, args...)
		process := h.Start(t, append(line, "--data-dir="+h.DataDir)...)
		waitFor(t, h, metricsURL+"/healthz", "ok")
		if body, err := h.Get(metricsURL + "/readyz"); err == nil || !strings.Contains(body, "not ready") {
			t.Errorf("the %s's /readyz says %q", role, body)
		}
		lab.Eventually(t, "the admin socket", func() error { return h.Run(t, "test", "-S", h.DataDir+"/"+role+"/admin.sock").Err() })
		h.Postern(t, "status").Fails(t, "has been starting for")
		h.Run(t, append(line, "--data-dir=second")...).Fails(t, "address already in use", "set another metrics-address")
		if code := process.Stop(t); code != 0 {
			t.Errorf("SIGTERM ended the %s with status %d", role, code)
		}
	}
}
