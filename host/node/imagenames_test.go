//go:build linux

package node

import "testing"

func TestPauseComesFromTheSystemDefaultRegistry(t *testing.T) {
	for _, c := range []struct{ flag, registry, want string }{
		{"--debug", "", "registry.k8s.io/pause:3.10"},
		{"--debug", "r.example:5000", "r.example:5000/pause:3.10"},
		{"--debug", "r.example/k8s", "r.example/k8s/pause:3.10"},
		{"--pause-image=team/pause:1", "r.example", "r.example/team/pause:1"},
		{"--pause-image=pause:1", "r.example", "r.example/pause:1"},
		{"--pause-image=localhost/pause:1", "r.example", "localhost/pause:1"},
		{"--pause-image=registry.k8s.io/pause:3.10", "r.example", "registry.k8s.io/pause:3.10"},
	} {
		if got := pauseImage(agentConfig(t, c.flag), c.registry); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
	if got := underRegistry("r.example/k8s", "r.example/k8s/app:1"); got != "r.example/k8s/app:1" {
		t.Errorf("an image that is there already became %s", got)
	}
}
