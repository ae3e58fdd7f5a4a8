//go:build linux

package lab

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/postern-project/postern/modules"
	"github.com/postern-project/postern/sdk"
)

// builtinSums names the directories in which a server keeps the machine code of the built-in policies.
var builtinSums = sync.OnceValues(func() (sums []string, err error) {
	for _, mode := range []sdk.Mode{sdk.ModeDisabled, sdk.ModeAgent, sdk.ModePod, sdk.ModeCluster} {
		binary, err := modules.Binary(mode)
		if err != nil {
			return nil, err
		}
		sums = append(sums, fmt.Sprintf("%x", sha256.Sum256(binary)))
	}
	return sums, nil
})

// sharePolicyCache lets a test's new server use what earlier ones compiled, which is a
// third of the processor time of its start. The tour and the benchmarks start from nothing.
func (h *Host) sharePolicyCache(t T) {
	t.Helper()
	if _, err := os.Stat(h.DataDir); err == nil || h.Build != Postern || !testing.Testing() {
		return
	}
	sums, err := builtinSums()
	must(t, "reading the built-in policies", err)
	own := filepath.Join(h.DataDir, "server", "policy-cache")
	must(t, "making the data directory", os.Mkdir(h.DataDir, 0o755))
	must(t, "making the policy cache", os.MkdirAll(own, 0o700))
	for _, sum := range sums {
		shared := filepath.Join(cacheDir(), "policy-cache", sum)
		must(t, "making the policy cache", os.MkdirAll(shared, 0o755))
		must(t, "making the policy cache", os.Symlink(shared, filepath.Join(own, sum)))
	}
}
