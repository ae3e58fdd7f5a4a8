package cmdline

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAConfigFileGetsOnlyWhatItLeavesOut(t *testing.T) {
	defaults := map[string]json.RawMessage{"client.kubeconfig": Quote("ours"), "max": json.RawMessage("0")}
	for text, want := range map[string]string{
		"kind: K": `{"client":{"kubeconfig":"ours"},"kind":"K","max":0}`,
		"client: {kubeconfig: '', qps: 9}\nmax: 7": `{"client":{"kubeconfig":"ours","qps":9},"max":7}`,
		"{client: {kubeconfig: theirs}, max: 7}":   "{client:{kubeconfig:theirs},max:7}",
		"client: 5":                                "error",
		"# nothing":                                "error",
	} {
		dir := t.TempDir()
		theirs := filepath.Join(dir, "theirs.yaml")
		if err := os.WriteFile(theirs, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		flags, got := Parse([]string{"config=" + theirs}), "error"
		if err := flags.CompleteConfig(defaults, filepath.Join(dir, "copy")); err == nil {
			used, _ := os.ReadFile(flags.Value("config"))
			got = strings.Join(strings.Fields(string(used)), "")
		} else if !strings.Contains(err.Error(), theirs) {
			t.Errorf("%v does not name the file", err)
		}
		if got != want {
			t.Errorf("%q became %s", text, got)
		}
	}
}
