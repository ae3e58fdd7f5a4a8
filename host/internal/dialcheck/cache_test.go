package dialcheck

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/tunnel"
)

func TestPodsAreRememberedUntilTheAPIServerHasSpoken(t *testing.T) {
	before := edge(config.ModePod)
	before.Memory = filepath.Join(t.TempDir(), "pods.json")
	before.SetPod(podAt("kept", "10.42.0.3", nil))
	before.SetPod(podAt("deleted", "10.42.0.4", nil))
	stopping, stop := context.WithCancel(t.Context())
	stop()
	before.keepCache(stopping)

	restart := func(node string) *Authorizer {
		options := before.Options
		options.Node.Name = node
		a := New(options)
		a.Apply(tunnel.Settings{Mode: string(config.ModePod)})
		return a
	}
	if admits(restart("other"), "10.42.0.3:80") {
		t.Error("another node's pods were loaded")
	}
	a := restart("edge")
	if !admits(a, "10.42.0.3:80") || !admits(a, "10.42.0.4:80") {
		t.Fatal("the pods were forgotten")
	}
	a.SetPod(podAt("kept", "10.42.0.3", nil))
	if a.dropCachedPods(); !admits(a, "10.42.0.3:80") || admits(a, "10.42.0.4:80") {
		t.Error("the first list did not replace the cache")
	}
}
