//go:build linux

package release

import (
	"encoding/json"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

// The policy checks every fact of ABI 1, and gives every kind of answer.
func TestReleasedPolicyRuns(t *testing.T) {
	h := lab.New(t).Host(t, "author")
	if *record {
		writeTestdata(t, "policy.wasm.gz", h.Run(t, "gzip", "-9nc", filepath.Join(filepath.Dir(lab.Release.Path(t)), "policy.wasm")).OK(t))
		h.Run(t, lab.Release.Path(t), "policy", "test", filepath.Join(filepath.Dir(lab.Release.Path(t)), "policy.wasm"), testdata("policy/cases.yaml")).OK(t)
	}
	module := h.WriteFile(t, "policy.wasm", h.Run(t, "gzip", "-dc", testdata("policy.wasm.gz")).OK(t))
	h.Run(t, lab.Postern.Path(t), "policy", "test", "--timeout=5s", module, testdata("policy/cases.yaml")).OK(t)
}

// Between them the files set every key of the release.
func TestReleasedConfigFilesMeanTheSame(t *testing.T) {
	h := lab.New(t).Host(t, "hq")
	h.WriteFile(t, "/etc/postern/token", "token-from-a-file\n")
	h.WriteFile(t, "/etc/postern/agent-token", "agent-token-from-a-file\n")
	for _, name := range []string{"server", "external-etcd", "attached-server", "attached-agent"} {
		path := h.WriteFile(t, "/etc/postern/checked.yaml", readFile(t, testdata("config/"+name+".yaml")))
		check := func(build *lab.Need) string {
			return h.Run(t, build.Path(t), "config", "check", path, "-o", "json").OK(t)
		}
		if *record {
			writeTestdata(t, "config/"+name+".json", check(lab.Release))
		}
		var want, got struct{ Settings, Policies []map[string]json.RawMessage }
		must(t, json.Unmarshal([]byte(readFile(t, testdata("config/"+name+".json"))), &want), json.Unmarshal([]byte(check(lab.Postern)), &got))
		for _, old := range slices.Concat(want.Settings, want.Policies) {
			if !slices.ContainsFunc(slices.Concat(got.Settings, got.Policies), func(now map[string]json.RawMessage) bool { return includes(now, old) }) {
				t.Errorf("%s.yaml: config check no longer shows %s", name, old)
			}
		}
	}
}

func includes(all, part map[string]json.RawMessage) bool {
	for field, value := range part {
		if !reflect.DeepEqual(all[field], value) {
			return false
		}
	}
	return true
}
