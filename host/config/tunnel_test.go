package config

import (
	"strings"
	"testing"
	"time"
)

func TestResumeTimeoutMayBeZeroAndBindsAnAgentOnlyIfSet(t *testing.T) {
	agent := []string{"--server=https://192.0.2.1:6443", "--token=secret", "--node-ip=192.0.2.2"}
	cfg, err := Parse(RoleAgent, agent...)
	if err != nil || cfg.TunnelResumeTimeout != 2*time.Minute || cfg.AgentResumeTimeout() != nil {
		t.Fatalf("by default: %+v, %v", cfg, err)
	}
	for text, want := range map[string]time.Duration{"0": 0, "0s": 0, "90s": 90 * time.Second} {
		if cfg, err := Parse(RoleAgent, append(agent, "--tunnel-resume-timeout="+text)...); err != nil || *cfg.AgentResumeTimeout() != want {
			t.Errorf("%s: %+v, %v", text, cfg, err)
		}
	}
	for _, text := range []string{"-1s", "120", "soon"} {
		if _, err := Parse(RoleAgent, append(agent, "--tunnel-resume-timeout="+text)...); err == nil || !strings.Contains(err.Error(), "tunnel-resume-timeout") {
			t.Errorf("%s: %v", text, err)
		}
	}
}
