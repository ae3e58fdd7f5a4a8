package meter_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"

	"github.com/postern-project/postern/host/policy/meter"
	w "github.com/postern-project/postern/host/policy/wasmtest"
)

func TestHugeDeclarationsAreRefusedWithoutAllocatingForThem(t *testing.T) {
	for name, binary := range w.Oversized() {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := meter.Rewrite(binary)
		runtime.ReadMemStats(&after)
		if !errors.Is(err, meter.ErrTooCostly) || !strings.Contains(err.Error(), "the limit is") {
			t.Errorf("%s: got %v", name, err)
		}
		if used := after.TotalAlloc - before.TotalAlloc; used > 1<<20 {
			t.Errorf("%s: %d bytes were allocated for a module of %d", name, used, len(binary))
		}
	}
}

func TestRefusals(t *testing.T) {
	section := func(id byte, content string) w.Module { return w.Module{Sections: map[byte]string{id: content}} }
	for want, m := range map[string]w.Module{
		// The meter's own come right after the module's.
		"global 0 does not exist":   {Decide: w.Const(1) + "\x24\x00" + w.Pass},
		"local 1 does not exist":    {Decide: w.Const(1) + "\x21\x01" + w.Pass},
		"function 5 does not exist": {Decide: w.Call(5) + w.Pass},
		"type 6 does not exist":     {Decide: "\x02\x06" + w.End + w.Pass},
		"global 1 does not exist":   section(w.ExportSection, w.Vector(w.Sized("fuel")+"\x03\x01")),

		"uses SIMD":             {Decide: "\xfd\x0c"},
		"instruction 0x12":      {Decide: "\x12\x03"}, // a tail call
		"table.grow":            {Decide: "\xfc\x0f\x00"},
		"shared or 64-bit":      section(w.MemorySection, w.Vector("\x03\x01\x01")),
		"is not a function":     section(w.ImportSection, w.Vector(w.Sized("env")+w.Sized("memory")+"\x02\x00\x01")),
		"branches and locals":   {Locals: 1900, Decide: strings.Repeat(w.Block+w.End, 500) + w.Pass},
		"larger than the limit": {Data: strings.Repeat("x", meter.MaxSize)},
	} {
		if _, err := meter.Rewrite(m.Binary()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// program returns random code that ends, and folds what it does into local 0.
func program(random *rand.Rand, depth int) (code string) {
	fold := func(value string) string { return w.Argument + w.Const(31) + "\x6c" + value + "\x6a\x21\x00" }
	for range random.IntN(5) {
		counter := w.Number(uint32(1 + depth))
		switch choice := random.IntN(7); {
		case choice == 0 && depth < 4:
			code += w.Argument + w.Const(4) + "\x71" + w.If + program(random, depth+1) + "\x05" + program(random, depth+1) + w.End
		case choice == 1 && depth < 4:
			code += w.Const(1+random.Int32N(4)) + "\x21" + counter + w.Loop + program(random, depth+1) +
				"\x20" + counter + w.Const(1) + w.Subtract + "\x22" + counter + w.BranchIf + w.End
		case choice == 2:
			code += w.Const(0) + w.Argument + w.Const(random.Int32N(64)) + w.Fill + fold(w.Const(30)+"\x28\x02\x00")
		case choice == 3:
			code += w.Argument + w.Call(1) + fold("\x23\x00")
		case choice == 4:
			// Through the table: the import, or the helper.
			code += w.Argument + w.Const(random.Int32N(2)) + "\x11" + string([]byte{w.TypeHelper, 0}) + fold("\x23\x00")
		default:
			code += fold(w.Const(random.Int32()))
		}
	}
	return code
}

func randomModule(seed uint64) []byte {
	return w.Module{
		Imports: []w.Import{{Module: "test", Name: "nothing", Type: w.TypeHelper}},
		Helper:  w.Argument + "\x24\x00",
		Decide:  program(rand.New(rand.NewPCG(seed, 0)), 0) + w.Argument + "\xad",
		Locals:  4,
		Sections: map[byte]string{
			w.TableSection:   w.Vector("\x70\x00\x02"),
			w.GlobalSection:  w.Vector("\x7f\x01" + w.Const(7) + w.End),
			w.ElementSection: w.Vector("\x00" + w.Const(0) + w.End + w.Vector("\x00", "\x01")),
		},
	}.Binary()
}

func TestRewritingKeepsWhatAModuleComputes(t *testing.T) {
	ctx := t.Context()
	engine := wazero.NewRuntimeWithConfig(ctx, wazero.NewRuntimeConfigInterpreter())
	defer engine.Close(ctx)
	ticks := 0
	_, tickErr := engine.NewHostModuleBuilder(meter.TickModule).NewFunctionBuilder().
		WithFunc(func(uint32) uint32 { ticks++; return 0 }).Export(meter.TickName).Instantiate(ctx)
	_, testErr := engine.NewHostModuleBuilder("test").NewFunctionBuilder().WithFunc(func(uint32) {}).Export("nothing").Instantiate(ctx)
	if err := errors.Join(tickErr, testErr); err != nil {
		t.Fatal(err)
	}
	run := func(binary []byte) uint64 {
		module, err := engine.Instantiate(ctx, binary)
		if err != nil {
			t.Fatal(err)
		}
		defer module.Close(ctx)
		results, err := module.ExportedFunction("postern_decide").Call(ctx, 12345)
		if err != nil {
			t.Fatal(err)
		}
		return results[0]
	}
	for seed := range uint64(300) {
		original := randomModule(seed)
		metered, err := meter.Rewrite(original)
		if err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		ticks = 0
		if want, got := run(original), run(metered.Binary); got != want || ticks == 0 {
			t.Errorf("seed %d: got %d after %d ticks, want %d", seed, got, ticks, want)
		}
	}
}

// FuzzRewrite checks that the output stays in proportion, and that the meter
// can read again whatever wazero accepts of it.
func FuzzRewrite(f *testing.F) {
	for seed := range uint64(8) {
		f.Add(randomModule(seed))
		f.Add(jumpingModule(seed))
	}
	for _, binary := range w.Oversized() {
		f.Add(binary)
	}
	config := wazero.NewRuntimeConfigInterpreter().WithCoreFeatures(api.CoreFeaturesV2)
	valid := func(binary []byte) (err error) {
		defer func() {
			if recover() != nil {
				err = errors.New("wazero panicked")
			}
		}()
		engine := wazero.NewRuntimeWithConfig(context.Background(), config)
		defer engine.Close(context.Background())
		_, err = engine.CompileModule(context.Background(), binary)
		return err
	}
	f.Fuzz(func(t *testing.T, binary []byte) {
		metered, err := meter.Rewrite(binary)
		if err != nil {
			return
		}
		if len(metered.Binary) > 40*len(binary)+200 || !bytes.Contains(metered.Binary, []byte(meter.TickModule)) {
			t.Fatalf("%d bytes became %d", len(binary), len(metered.Binary))
		}
		if valid(metered.Binary) != nil {
			return
		}
		if _, err := meter.Rewrite(metered.Binary); errors.Is(err, meter.ErrMalformed) {
			t.Fatalf("the meter cannot read its own output: %v", err)
		}
	})
}

func TestDamagedModulesAreRefusedOrRewrittenInProportion(t *testing.T) {
	random, refused := rand.New(rand.NewPCG(5, 6)), 0
	const rounds = 10_000
	for seed := range uint64(rounds) {
		binary := randomModule(seed % 50)
		for range 1 + random.IntN(3) {
			binary[random.IntN(len(binary))] = byte(random.Uint32())
		}
		if metered, err := meter.Rewrite(binary); err != nil {
			refused++
		} else if len(metered.Binary) > 40*len(binary) {
			t.Fatalf("%x grew to %d bytes", binary, len(metered.Binary))
		}
	}
	if refused == 0 || refused == rounds {
		t.Errorf("%d of %d were refused", refused, rounds)
	}
}
