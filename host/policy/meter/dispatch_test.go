package meter_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/tetratelabs/wazero"

	"github.com/postern-project/postern/host/policy/meter"
	w "github.com/postern-project/postern/host/policy/wasmtest"
)

const (
	setNext, getNext = "\x21\x01", "\x20\x01"
	branch           = "\x0c"
)

// dispatchLoop lays the parts out as Go's compiler does. Local 1 chooses, through table, the part to run.
// In part i the loop has the label len(parts)-1-i.
func dispatchLoop(table []uint32, parts ...string) string {
	code := w.Loop + strings.Repeat(w.Block, len(parts)) + getNext + "\x0e" + w.Number(uint32(len(table)-1))
	for _, label := range table {
		code += w.Number(label)
	}
	return code + w.End + strings.Join(parts, w.End) + w.End
}

// randomJumps folds its path into local 0. Local 2 counts the jumps, so that it ends.
func randomJumps(random *rand.Rand) string {
	parts, table := make([]string, 1+random.IntN(8)), make([]uint32, 1+random.IntN(12))
	for i := range table {
		if table[i] = random.Uint32N(uint32(len(parts))); random.IntN(10) == 0 {
			table[i] = uint32(len(parts) + 1) // out of the loop
		}
	}
	for i := range parts {
		loop := uint32(len(parts) - 1 - i)
		parts[i] = w.Argument + w.Const(31) + "\x6c" + w.Const(random.Int32()) + "\x6a" + getNext + "\x6a\x21\x00"
		for range random.IntN(3) {
			// Some only look like a jump: they set another local, or branch elsewhere.
			set, label := setNext, loop+1
			if random.IntN(8) == 0 {
				set = "\x21\x00"
			}
			if random.IntN(8) == 0 {
				label = random.Uint32N(loop + 3)
			}
			value := []int32{random.Int32N(14), random.Int32N(14), random.Int32N(200) - 100}[random.IntN(3)]
			allowed := "\x20\x02" + w.Const(1) + "\x6a\x22\x02" + w.Const(60) + "\x48"
			parts[i] += allowed + w.Argument + w.Const(random.Int32N(20)) + "\x76\x71" + w.If + w.Const(value) + set + branch + w.Number(label) + w.End
		}
	}
	return w.Block + w.Const(random.Int32N(3)) + setNext + dispatchLoop(table, parts...) + w.End
}

// runMetered gives no fuel, so that every charge is a tick, and stops the module after limit of them.
func runMetered(t *testing.T, binary []byte, limit int) (result uint64, ticks int, err error) {
	t.Helper()
	engine := wazero.NewRuntimeWithConfig(t.Context(), wazero.NewRuntimeConfigInterpreter())
	defer engine.Close(t.Context())
	_, hostErr := engine.NewHostModuleBuilder(meter.TickModule).NewFunctionBuilder().WithFunc(func(uint32) uint32 {
		if ticks++; ticks > limit {
			panic(errors.New("stopped"))
		}
		return 0
	}).Export(meter.TickName).Instantiate(t.Context())
	module, err := engine.Instantiate(t.Context(), binary)
	if err := errors.Join(hostErr, err); err != nil {
		t.Fatal(err)
	}
	values := []uint64{12345}
	err = module.ExportedFunction("postern_decide").CallWithStack(t.Context(), values)
	return values[0], ticks, err
}

func rewritten(t *testing.T, binary []byte) []byte {
	t.Helper()
	metered, err := meter.Rewrite(binary)
	if err != nil {
		t.Fatal(err)
	}
	return metered.Binary
}

func jumpingModule(seed uint64) []byte {
	random := rand.New(rand.NewPCG(seed, 1))
	return w.Module{Locals: 2, Decide: randomJumps(random) + randomJumps(random) + w.Argument + "\xad"}.Binary()
}

func TestShorterJumpsKeepWhatAModuleComputes(t *testing.T) {
	for seed := range uint64(500) {
		original := jumpingModule(seed)
		want, _, wantErr := runMetered(t, original, 0)
		if got, _, err := runMetered(t, rewritten(t, original), 1000); got != want || errors.Join(err, wantErr) != nil {
			t.Fatalf("seed %d: got %d, %v; want %d, %v", seed, got, err, want, wantErr)
		}
	}
}

func TestOnlyJumpsForwardGoUnpaid(t *testing.T) {
	jump := func(part int32, loop uint32) string { return w.Const(part) + setNext + branch + w.Number(loop) }
	module := func(last string) []byte {
		return rewritten(t, w.Module{Locals: 1, Decide: dispatchLoop([]uint32{0, 1, 2, 3, 4}, jump(2, 3), w.Unreachable, jump(3, 1), last) + w.Pass}.Binary())
	}
	if _, ticks, err := runMetered(t, module(""), 100); ticks != 1 || err != nil {
		t.Errorf("two jumps forward took %d ticks, %v; want only the one at the start", ticks, err)
	}
	// To the first part, to a later one, to its own, and to the loop by way of the table.
	for _, part := range []int32{0, 2, 3, 4, -1} {
		if _, _, err := runMetered(t, module(jump(part, 0)), 100); err == nil || !strings.Contains(err.Error(), "stopped") {
			t.Errorf("an endless jump back to %d ended with %v", part, err)
		}
	}
}
