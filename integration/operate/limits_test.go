//go:build linux

package operate

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/modules"
)

// A costlyFile is within its limit in bytes, but shaped to take the most time or memory.
type costlyFile struct {
	name, command string // FILE in the command stands for the file
	text          string
	dropIns       int // copies of the text to put beside it
	cause         string
}

func numbered(format string, count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

func costlyFiles() []costlyFile {
	const (
		config   = "config check FILE"
		cases    = "policy test pod.wasm FILE"
		settings = "policy inspect pod.wasm --settings FILE"
		attached = "server --data-dir=data --token=secret --kubeconfig FILE"
		tooMuch  = "too much YAML"
	)
	repeat := strings.Repeat
	doubling := "l0: &l0 [x, x]\n"
	for i := range 60 {
		doubling += fmt.Sprintf("l%d: &l%d [*l%d, *l%[3]d]\n", i+1, i+1, i)
	}
	longValue := `&a "` + repeat("a,", 200_000) + `"`
	labels := func(pairs string) string { return "cases:\n- request:\n    pod:\n      labels: {" + pairs + "}" }
	return []costlyFile{
		{"aliases that double", config, doubling, 0, tooMuch},
		{"aliases of a long value", config, "tls-san: [" + longValue + repeat(",*a", 150_000) + "]", 0, tooMuch},
		{"a few aliases of a long value", config, "tls-san: [" + longValue + repeat(",*a", 30) + "]", 0, "limit of 1024 values"},
		{"aliases of many lines", config, "tls-san:\n- &a |\n" + repeat("  a\n", 100_000) + repeat("- *a\n", 70), 0, "limit of 1024 values"},
		{"an alias of itself", config, "policies: {a: {settings: &a {b: *a}}}", 0, "inside the value that it names"},
		{"settings that many policies share", config, "policies:\n  a: &a {settings: {a: [" + repeat("1,", 30_000) + "]}}\n" + numbered("  p%d: *a\n", 8000), 0, tooMuch},
		{"merge keys", config, "policies:\n  a: {settings: &a {" + numbered("k%d: 1,", 4000) + "}}\n  b: {settings: {<<: [" + repeat("*a,", 200_000) + "]}}", 0, tooMuch},
		{"many policies", config, "policies:\n" + numbered("  p%d: {mode: x, timeout: 1s, on-failure: pass}\n", 8000), 0, "mode"},
		{"many unknown keys", config, numbered("---\nunknown-key-%d: 1\n", 40_000), 0, "more than 1024 keys"},
		{"long unknown keys", config, numbered(repeat("k", 900)+"%d: 1\n", 1024), 0, "unknown key"},
		{"a long list", config, "tls-san: [" + repeat("a,", 490_000) + "]", 0, "limit of 1024 values"},
		{"deep nesting", config, "a: " + repeat("[", 500_000), 0, "depth"},
		{"many full drop-ins", config, "tls-san+: [" + repeat("a,", 100_000) + "]", 100, tooMuch},
		{"many drop-ins with policies", config, "policies:\n" + numbered("  p%d: {mode: x}\n", 1000), 200, tooMuch},
		{"cases of tiny values", cases, "cases: [" + repeat("a,", 2_000_000) + "]", 0, tooMuch},
		{"keys without values", cases, labels(repeat("a,", 590_000)), 0, tooMuch},
		{"many labels", cases, labels(numbered("k%d: a,", 290_000)), 0, tooMuch},
		{"one label many times", cases, labels(repeat("k: a,", 8000)), 0, tooMuch},
		{"aliases of a case", cases, "cases:\n- &a {expect: {action: pass}, request: {ip: 192.0.2.7, port: 1}}\n" + repeat("- *a\n", 30_000) + "- {}", 0, "no request"},
		{"settings that double", settings, doubling, 0, tooMuch},
		{"a kubeconfig with aliases", attached, "clusters: [" + longValue + repeat(",*a", 50_000) + "]", 0, tooMuch},
	}
}

// write returns the command that reads the file. The kernel ends it at 1 GiB, or at ten times the processor time allowed.
func (f costlyFile) write(t lab.T, h *lab.Host) []string {
	path := h.WriteFile(t, strings.ReplaceAll(f.name, " ", "-")+"/costly.yaml", f.text)
	for i := range f.dropIns {
		h.WriteFile(t, filepath.Join(path+".d", fmt.Sprint(i, ".yaml")), f.text)
	}
	module, err := modules.Binary("pod")
	if err != nil {
		t.Fatalf("%v", err)
	}
	h.WriteFile(t, "pod.wasm", string(module))
	return append([]string{"prlimit", "--data=1073741824", "--cpu=20", lab.Postern.Path(t)}, strings.Fields(strings.ReplaceAll(f.command, "FILE", path))...)
}

func TestCostlyFilesAreRefusedByName(t *testing.T) {
	t.Parallel()
	h := lab.New(t).Host(t, "hq")
	for _, f := range costlyFiles() {
		t.Run(f.name, func(t *testing.T) {
			if result := h.Run(t, f.write(t, h)...); result.Code != 1 || !strings.Contains(result.Stderr, "costly.yaml") || !strings.Contains(result.Stderr, f.cause) {
				t.Errorf("want the file's name and %q, got status %d: %.300s", f.cause, result.Code, result.Stderr)
			}
		})
	}
}

func BenchmarkRefusingCostlyFiles(b *testing.B) {
	h := lab.New(b).Host(b, "hq")
	for _, f := range costlyFiles() {
		b.Run(f.name, func(b *testing.B) {
			args := f.write(b, h)
			for b.Loop() {
				cmd := exec.Command(args[0], args[1:]...)
				if err := h.StartCommand(cmd); err != nil || cmd.Wait() == nil {
					b.Fatalf("it was not refused: %v", err)
				}
				b.ReportMetric((cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds(), "cpu-s")
				b.ReportMetric(float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss>>10), "MiB")
			}
		})
	}
}
