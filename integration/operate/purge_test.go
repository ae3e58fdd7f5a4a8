//go:build linux

package operate

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

func checkPurge(t *testing.T, server *lab.Server) {
	hq := server.Host
	purge := []string{lab.Postern.Path(t), "killall", "--purge", "--data-dir=" + hq.DataDir}
	hq.RunInput(t, "yes\n", purge...).Fails(t, "still running")
	server.Stop(t)
	hq.WriteFile(t, filepath.Join(hq.DataDir, "server/audit.yaml"), "mine")
	for _, answer := range []string{"", "no\n"} {
		hq.RunInput(t, answer, purge...).Fails(t, "server/db/etcd", "only copy", "server/audit.yaml", "nothing was stopped or removed")
	}
	volume := filepath.Join(hq.DataDir, "server/tls/volume")
	hq.Run(t, "sh", "-ec", `mkdir "$0"; mount -t tmpfs none "$0"`, volume).OK(t)
	hq.RunInput(t, "yes\n", purge...).Fails(t, volume+" is mounted")
	hq.Run(t, "umount", volume).OK(t)
	stored(t, hq, "server/db/etcd/postern.json")

	hq.RunInput(t, "yes\r\n", purge...).OK(t)
	// A file that shows up here is missing from the list in cmd/internal/purge.
	left := strings.Fields(hq.Run(t, "sh", "-c", `find "$0" ! -type d | sort`, hq.DataDir).OK(t))
	if len(left) != 3 || filepath.Base(left[0]) != "audit.yaml" {
		t.Fatalf("want the operator's file, a snapshot and the token; left are %q", left)
	}
	if out := hq.Postern(t, "etcd-snapshot", "verify", left[1], "--token-file="+left[2]).OK(t); strings.Contains(out, "no token") {
		t.Error(out)
	}
}
