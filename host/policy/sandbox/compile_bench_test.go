package sandbox_test

import (
	"errors"
	"maps"
	"slices"
	"sort"
	"strings"
	"syscall"
	"testing"

	"github.com/postern-project/postern/host/policy/meter"
	"github.com/postern-project/postern/host/policy/sandbox"
	w "github.com/postern-project/postern/host/policy/wasmtest"
)

// costlyShapes are the kinds of code on which the compiler is slowest. Each returns one function of size n.
var costlyShapes = map[string]func(n int) string{
	"branches":     func(n int) string { return strings.Repeat(w.Argument+w.If+w.Const(1)+"\x21\x00"+w.End, n) },
	"nested-ifs":   func(n int) string { return strings.Repeat(w.Argument+w.If, n) + strings.Repeat(w.End, n) },
	"nested-loops": func(n int) string { return strings.Repeat(w.Loop, n) + strings.Repeat(w.Argument+w.BranchIf+w.End, n) },
	"one-target":   func(n int) string { return w.Block + strings.Repeat(w.Argument+w.BranchIf, n) + w.End },
	"table": func(n int) string {
		return w.Block + w.Argument + "\x0e" + w.Sized(strings.Repeat("\x00", n)) + "\x00" + w.End
	},
	"loads":       func(n int) string { return w.Argument + strings.Repeat(load, n) + w.Call(0) },
	"divisions":   func(n int) string { return w.Argument + strings.Repeat(w.Argument+"\x6d", n) + w.Call(0) },
	"truncations": func(n int) string { return w.Argument + strings.Repeat("\xb3\xa9", n) + w.Call(0) },
	"calls":       func(n int) string { return strings.Repeat(w.Argument+w.Call(0), n) },
	"fills":       func(n int) string { return strings.Repeat(w.Argument+w.Argument+w.Argument+w.Fill, n) },
	"live-values": func(n int) string {
		return strings.Repeat(w.Argument+load, n) + strings.Repeat(w.Argument+w.If+w.End, n) + strings.Repeat(w.Call(0), n)
	},
	"live-locals": func(n int) string {
		return w.Loop + strings.Repeat(w.Argument+w.BranchIf, n) + touchLocals() + w.Argument + w.BranchIf + w.End
	},
	"locals-in-loops": func(n int) string {
		return strings.Repeat(w.Loop, n) + touchLocals() + strings.Repeat(w.Argument+w.BranchIf+w.End, n)
	},
}

const (
	load       = "\x28\x02\x00"
	manyLocals = 500
)

func touchLocals() (code string) {
	for i := range uint32(manyLocals) {
		code += "\x20" + w.Number(i) + load + "\x21" + w.Number(i)
	}
	return code
}

// BenchmarkCostliestCompile loads, for each shape, the largest module that the
// meter admits. Each must load or be refused; the compiler's peak is reported.
func BenchmarkCostliestCompile(b *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(costlyShapes)) {
		b.Run(name, func(b *testing.B) {
			build := func(n int) []byte {
				m := w.Module{Decide: costlyShapes[name](n) + w.Pass}
				if strings.Contains(name, "locals") {
					m.Locals = manyLocals
				}
				return m.Binary()
			}
			binary := build(sort.Search(1<<20, func(n int) bool { _, err := meter.Rewrite(build(n + 1)); return err != nil }))
			for b.Loop() {
				o := options()
				o.CacheDir = b.TempDir()
				module, err := sandbox.Load(b.Context(), binary, o)
				if err == nil {
					module.Close()
				} else if !errors.Is(err, meter.ErrTooCostly) {
					b.Fatal(err)
				}
				b.Logf("%d bytes: %v", len(binary), err)
			}
			var usage syscall.Rusage
			_ = syscall.Getrusage(syscall.RUSAGE_CHILDREN, &usage)
			b.ReportMetric(float64(usage.Maxrss>>10), "MiB-peak-so-far")
		})
	}
}
