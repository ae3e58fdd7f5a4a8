//go:build linux

// Package operate tests what an operator meets around the main job: the command
// line, the shipped files, installing, and watching a running server.
package operate

import (
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

var prometheus = lab.Conda("prometheus", "prometheus")

func TestMain(m *testing.M) { lab.Main(m, prometheus) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
