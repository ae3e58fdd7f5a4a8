//go:build linux

package lab

import (
	"os"
	"path/filepath"
)

// raceReports starts the name of each file that a program built with -race writes on the host.
func (h *Host) raceReports() string { return filepath.Join(h.Dir, "race-report") }

// failOnRaceReport is needed because a program that races runs on, and few tests see its exit status.
func (l *Lab) failOnRaceReport(t T) {
	for _, h := range l.allHosts() {
		paths, err := filepath.Glob(h.raceReports() + ".*")
		must(t, "looking for race reports", err)
		for _, path := range paths {
			report, err := os.ReadFile(path)
			must(t, "reading a race report", err)
			t.Fatalf("a program on %s has a data race:\n%s", h.Name, report)
		}
	}
}
