//go:build linux

package policy

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/cases"
	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/integration/lab"
)

// These only ask the modules; nothing is dialled, and the host has no way out.
func TestExamplesPassTheirCases(t *testing.T) {
	t.Parallel()
	host := lab.New(t).Host(t, "laptop")
	files, _ := filepath.Glob(filepath.Join(lab.Checkout(), "plugins", "*", "cases.yaml"))
	if len(files) < 4 {
		t.Fatalf("found only %v", files)
	}
	for _, file := range files {
		name := filepath.Base(filepath.Dir(file))
		t.Run(name, func(t *testing.T) {
			all, err := cases.Read(file)
			must(t, err)
			// The module must take its README's settings too: it then answers, rather than refuses.
			readme := codeBlock.FindStringSubmatch(string(read(t, filepath.Dir(file), "README.md")))
			cfg, err := config.Parse(config.RoleServer, "--config", host.WriteFile(t, name+".yaml", readme[2]))
			must(t, err)
			fromReadme := host.WriteFile(t, name+"-readme.yaml",
				fmt.Sprintf("settings: %s\ncases: [{request: {ip: 192.0.2.11, port: 10250, kind: kubelet}, expect: {action: pass}}]", cfg.Policies[name].Settings))
			if cfg.Policies[name].Settings == nil {
				t.Error("its README shows no settings")
			}
			contains(t, host.Postern(t, "policy", "test", modulePath(t, name), file, fromReadme).OK(t), fmt.Sprintf("%d of %[1]d cases passed", len(all)+1))
		})
	}
}

func TestModulesCompiledForVersion1StillRun(t *testing.T) {
	t.Parallel()
	host := lab.New(t).Host(t, "laptop")
	for _, language := range []string{"go", "c"} {
		fixture := filepath.Join(lab.Checkout(), "integration", "policy", "testdata", "abi-v1", language)
		module := host.WriteFile(t, language+".wasm", host.Run(t, "gzip", "-dc", fixture+".wasm.gz").OK(t))
		host.Postern(t, "policy", "test", module, fixture+".yaml").OK(t)
		if language == "go" {
			continue
		}
		wrong := host.WriteFile(t, "wrong.yaml", "\ufeffcases:\r\n- name: ssh\r\n  request: {ip: 192.0.2.7, port: 22}\r\n  expect: {action: pass}\r\n")
		host.Postern(t, "policy", "test", module, wrong).Fails(t, "FAIL  ssh (", "wrong.yaml:2)", "want pass", "got  deny: port 22", "1 of 1 cases failed")

		var report struct {
			sandbox.Info
			Call cases.Timing
		}
		must(t, json.Unmarshal([]byte(host.Postern(t, "policy", "inspect", module, "-o", "json").OK(t)), &report))
		sum, _, _ := strings.Cut(host.Run(t, "sha256sum", module).OK(t), " ")
		if report.ABI != 1 || report.SHA256 != sum || fmt.Sprint(report.Imports) != "[postern.log]" || report.Call.Mean <= 0 {
			t.Errorf("inspect reports %+v", report)
		}
	}
}

func TestANewProjectBuildsOfflineAndMistakesAreExplained(t *testing.T) {
	t.Parallel()
	host := lab.New(t).Host(t, "laptop")
	env := append([]string{"env", "HOME=" + host.Dir}, strings.Split(goEnvironment.Path(t), "\n")...)
	sh := func(script string) lab.Result {
		return host.Run(t, append(env, "sh", "-ec", "cd mine; "+script, "sh", lab.Postern.Path(t))...)
	}
	host.Postern(t, "policy", "new", "mine").OK(t)
	contains(t, sh(`go vet . github.com/postern-project/postern/sdk/...; make test POSTERN="$1"`).OK(t), "ok  \tpolicy.example/mine", "4 of 4 cases passed")

	sh(`GOOS=wasip1 GOARCH=wasm go build -o program.wasm . && "$1" policy inspect program.wasm`).Fails(t, "program.wasm: it is a program", "-buildmode=c-shared")
	sh(`go build -o native.wasm . && "$1" policy inspect native.wasm`).Fails(t, "not a WASM module", wasmBuild)
	sh(`"$1" policy test cases.yaml mine.wasm`).Fails(t, "cases.yaml: it is not a WASM module")

	must(t, os.WriteFile(filepath.Join(host.Dir, "mine", "main.go"), []byte(`package main
import "github.com/postern-project/postern/sdk"
func main() { sdk.Register(func(*sdk.Request) sdk.Decision { return sdk.Pass() }) }
`), 0o644))
	sh(`make && "$1" policy inspect mine.wasm`).Fails(t, "call sdk.Register from func init")
}
