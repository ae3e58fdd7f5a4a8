//go:build linux

package lab

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Processes returns the IDs, in the test's /proc, of the host's own processes that run the named program.
func (h *Host) Processes(t T, program string) (pids []int) {
	t.Helper()
	own, err := os.Readlink(h.proc("ns/pid"))
	if err != nil {
		t.Fatalf("host %s: %v", h.Name, err)
	}
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		// A process that ends meanwhile matches nothing.
		namespace, _ := os.Readlink(dir + "/ns/pid")
		line, _ := os.ReadFile(dir + "/cmdline")
		if path, _, _ := strings.Cut(string(line), "\x00"); namespace == own && filepath.Base(path) == program {
			pid, _ := strconv.Atoi(filepath.Base(dir))
			pids = append(pids, pid)
		}
	}
	return pids
}
