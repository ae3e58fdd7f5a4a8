//go:build linux

// Package addons_test covers server/manifests and the metrics API.
package addons_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m, lab.NodeTools) }

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func manifestPath(h *lab.Host, name string) string {
	return filepath.Join(h.DataDir, "server", "manifests", name)
}

func writeManifest(t *testing.T, h *lab.Host, name string, documents ...string) {
	t.Helper()
	path := manifestPath(h, name)
	must(t, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(strings.Join(documents, "\n---\n")), 0o600))
}

// waitStatus waits until the line of postern status with that name is as wanted.
func waitStatus(t *testing.T, s *lab.Server, name string, healthy bool, detail string) {
	t.Helper()
	s.WaitReady(t)
	lab.Eventually(t, name+" in the status of "+s.Host.Name, func() error {
		var report health.Report
		if err := json.Unmarshal([]byte(s.Host.Postern(t, "status", "-o", "json").Stdout), &report); err != nil {
			return err
		}
		for _, check := range report.Checks {
			for _, item := range check.Items {
				if item.Name == name && item.Healthy == healthy && strings.Contains(item.Detail, detail) && !item.Gates {
					return nil
				} else if item.Name == name {
					return fmt.Errorf("it is %+v", item)
				}
			}
		}
		return errors.New("it is not there")
	})
}

func waitGone(t *testing.T, s *lab.Server, object ...string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprint("the end of ", object), func() error {
		result := s.Kubectl(t, append([]string{"get", "--ignore-not-found", "-o", "name"}, object...)...)
		if result.Stdout != "" {
			return errors.New("there is still " + result.Stdout)
		}
		return result.Err()
	})
}
