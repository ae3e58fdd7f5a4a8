//go:build linux

package node

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/postern-project/postern/host/agent"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/retry"
)

// tokensWithin bounds the wait for pods' tokens, since the kubelet renews none for a pod that is ending.
const tokensWithin = time.Minute

// reload brings the programs to a new step of the CAs. The kubelet and kube-proxy read the server's CA only at their start,
// and a kubelet that has restarted asks for every pod's token again, which otherwise takes up to 48 minutes.
func (n *Node) reload(ctx context.Context, reload agent.Reload) {
	defer close(reload.Done)
	// This writes the file that joins the user's client CAs to ours, which the kubelet rereads.
	_ = retry.Do(ctx, retry.Policy{Pause: retryEvery, Log: n.log, Warning: "Cannot give the kubelet the new CAs; trying again"}, func() error {
		_, err := kubeletFlags(n.cfg, n.self, n.agent.Files(), n.layout)
		return err
	})
	if !reload.Restart {
		return
	}
	began := time.Now()
	for _, child := range n.children {
		if name := child.Status().Name; name == "kubelet" || name == "kube-proxy" {
			_ = child.RestartAndWait(ctx) // the child's own status says why it keeps failing
		}
	}
	waiting, cancel := context.WithTimeout(ctx, tokensWithin)
	defer cancel()
	root := cmp.Or(cmdline.Parse(n.cfg.KubeletArg).Value("root-dir"), kubeletRoot)
	if retry.Do(waiting, retry.Policy{Pause: 250 * time.Millisecond}, func() error { return tokensNewerThan(root, began) }) != nil && ctx.Err() == nil {
		n.log.Warn("A pod may still have a token from the old service-account key", "error", tokensNewerThan(root, began))
	}
}

func tokensNewerThan(kubeletRoot string, when time.Time) error {
	files, err := filepath.Glob(filepath.Join(kubeletRoot, "pods/*/volumes/kubernetes.io~projected/kube-api-access-*/token"))
	for _, file := range files {
		if info, err := os.Stat(file); err == nil && info.ModTime().Before(when) {
			return fmt.Errorf("the kubelet has not renewed %s", file)
		}
	}
	return err
}
