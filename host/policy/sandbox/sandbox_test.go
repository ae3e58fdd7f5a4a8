package sandbox_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/policy/sandbox"
	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/wire"
)

const wasi = "wasi_snapshot_preview1"

func options() sandbox.Options {
	return sandbox.Options{Timeout: 20 * time.Millisecond, MemoryLimit: 16 << 20, Log: slog.New(slog.DiscardHandler)}
}

func mustLoad(t *testing.T, m w.Module, o sandbox.Options) *sandbox.Module {
	t.Helper()
	module, err := sandbox.Load(t.Context(), m.Binary(), o)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(module.Close)
	return module
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v; want one line with %q", err, part)
		}
	}
}

func TestMisbehaviourFailsOneCallAndTheNextIsServed(t *testing.T) {
	const pages = 256
	fill := w.Const(0) + w.Const(0) + w.Const(pages<<16) + w.Fill
	less := w.Argument + w.Const(1) + w.Subtract + w.Call(0)
	random := w.Const(0) + w.Const(pages<<16) + w.Call(0) + w.Drop
	for name, c := range map[string]struct {
		module w.Module
		want   string
	}{
		"loop":                   {w.Module{Decide: w.Spin}, "ran past its timeout of 20ms"},
		"wide recursion":         {w.Module{Decide: w.Const(60) + w.Call(0), Helper: w.Argument + w.If + less + less + w.End}, "timeout"},
		"deep recursion":         {w.Module{Decide: w.Const(0) + w.Call(0), Helper: less}, "recursed too deeply"},
		"fills without a loop":   {w.Module{Decide: strings.Repeat(fill, 500), Pages: pages}, "timeout"},
		"host calls, no loop":    {w.Module{Decide: strings.Repeat(random, 500), Pages: pages, Imports: []w.Import{{Module: wasi, Name: "random_get", Type: w.TypeRandom}}}, "timeout"},
		"trap":                   {w.Module{Decide: w.Unreachable}, "crashed: wasm error: unreachable"},
		"exit":                   {w.Module{Decide: w.Const(0) + w.Call(0), Imports: []w.Import{{Module: wasi, Name: "proc_exit", Type: w.TypeHelper}}}, "exited with status 0"},
		"memory":                 {w.Module{Decide: w.Const(pages) + w.Grow + w.Drop + w.Unreachable}, "memory-limit of 16Mi"},
		"answer out of bounds":   {w.Module{Decide: w.Span(1<<30, 8) + w.Return}, "outside its memory"},
		"answer too long":        {w.Module{Decide: w.Span(0, 100_000) + w.Return}, "longer than 64Ki"},
		"log line out of bounds": {w.Module{Decide: w.Const(1) + w.Const(-1) + w.Const(9) + w.Call(0), Imports: []w.Import{{Module: "postern", Name: "log", Type: w.TypeLog}}}, "outside its memory"},
	} {
		t.Run(name, func(t *testing.T) {
			// It misbehaves on any request but the empty one.
			c.module.Decide = w.Argument + w.If + c.module.Decide + w.End + w.Pass
			o := options()
			if !strings.Contains(c.want, "timeout") {
				o.Timeout = time.Minute
			}
			module := mustLoad(t, c.module, o)
			for range 2 {
				_, err := module.Decide([]byte("x"), time.Minute)
				wantError(t, err, c.want)
				if _, err := module.Decide(nil, time.Minute); err != nil {
					t.Fatalf("the next call: %v", err)
				}
			}
		})
	}
}

func TestASpinningModuleDoesNotStallTheGarbageCollector(t *testing.T) {
	o := options()
	o.Timeout = time.Hour
	// It logs a line and then spins.
	stop := make(chan struct{})
	spinning := make(chan struct{}, 1)
	o.Log = slog.New(slog.NewTextHandler(writerFunc(func() { spinning <- struct{}{} }), nil))
	m := w.Module{Imports: []w.Import{{Module: "postern", Name: "log", Type: w.TypeLog}}}
	m.Decide = w.Const(1) + w.Const(0) + w.Const(1) + w.Call(0) + w.Spin + w.Pass
	module := mustLoad(t, m, o)
	go func() {
		defer close(stop)
		_, _ = module.Decide(nil, 3*time.Second)
	}()
	<-spinning
	runtime.GC()
	select {
	case <-stop:
		t.Error("a collection could not finish while the module ran")
	default:
	}
}

type writerFunc func()

func (f writerFunc) Write(p []byte) (int, error) { f(); return len(p), nil }

func TestAnswersAreChecked(t *testing.T) {
	deny := string(sdk.Deny("no").AppendWire(nil))
	for want, m := range map[string]w.Module{
		"runs past the end":          w.Replying("nonsense"),
		"action 9 is unknown":        w.Answering(sdk.Decision{Action: 9}),
		"not one byte":               w.Replying(string(wire.Append(nil, 1, "\x00\x01"))),
		"record 77 is unknown":       w.Replying(deny + string(wire.Append(nil, 77, ""))),
		`"" is not a node's name`:    w.Answering(sdk.Tunnel("", "")),
		`"a b" is not a node's name`: w.Answering(sdk.Tunnel("a\nb", "")),
		"is not a label selector":    w.Answering(sdk.TunnelAny("a in (", "")),
		"not one line":               w.Answering(sdk.TunnelAny("a=b,\nc=d", "")),
		"deny takes no fallback":     w.Answering(sdk.Deny("").OrDirect()),
		"direct takes no node":       w.Answering(sdk.Decision{Action: sdk.ActionDirect, Node: "a"}),
		"tunnel takes no selector":   w.Answering(sdk.Decision{Action: sdk.ActionTunnel, Node: "a", Selector: "b"}),
	} {
		_, err := mustLoad(t, m, options()).Decide(nil, time.Minute)
		wantError(t, err, "its answer is invalid", want)
	}

	ask := func(m w.Module) sandbox.Answer {
		answer, err := mustLoad(t, m, options()).Decide(nil, time.Minute)
		if err != nil {
			t.Fatal(err)
		}
		return answer
	}
	if got := ask(w.Replying(deny + string(wire.Append(nil, 0x8001, "a hint")))); got.Decision != sdk.Deny("no") {
		t.Errorf("with an optional record: got %s", got)
	}
	if got := ask(w.Answering(sdk.Deny("a\r\nB: \x1b[2J" + strings.Repeat("x", 999)))).Reason; len(got) > 200 || !strings.HasPrefix(got, "a  B: ?[2J") {
		t.Errorf("got the reason %q", got)
	}
	nodes := ask(w.Answering(sdk.TunnelAny("site=lab,!draining", "").OrDirect())).Nodes
	if !nodes.Matches(labels.Set{"site": "lab"}) || nodes.Matches(labels.Set{"site": "lab", "draining": ""}) {
		t.Errorf("got the selector %s", nodes)
	}
}

func TestLoadSaysWhatIsWrongAndHowToMendIt(t *testing.T) {
	exports := func(names ...string) w.Module {
		items := []string{w.Sized("memory") + "\x02\x00"}
		for _, name := range names {
			items = append(items, w.Sized(name)+"\x00\x01")
		}
		return w.Module{Sections: map[byte]string{w.ExportSection: w.Vector(items...)}}
	}
	importing := func(module, name string) w.Module { return w.Module{Imports: []w.Import{{Module: module, Name: name}}} }
	newer := importing("postern", "from_the_future")
	newer.Version = "postern_abi_v2"
	refusal := string(wire.Append(nil, wire.TagRefusal, "port\nis required"))
	whole := w.Module{}.Binary()
	for name, c := range map[string]struct {
		binary []byte
		want   []string
	}{
		"text":            {[]byte("package main\n"), []string{"not a WASM module", "GOOS=wasip1"}},
		"empty":           {nil, []string{"incomplete", "copy or build it again"}},
		"cut short":       {whole[:len(whole)-3], []string{"incomplete", "copy or build it again"}},
		"component":       {[]byte("\x00asm\x0d\x00\x01\x00"), []string{"component", "wasip1"}},
		"program":         {exports("postern_abi_v1", "_start").Binary(), []string{"-buildmode=c-shared"}},
		"no policy":       {exports("main").Binary(), []string{"not a Postern policy", "sdk.Register"}},
		"newer":           {newer.Binary(), []string{"needs ABI version 2", "upgrade Postern"}},
		"foreign import":  {importing("env", "socket").Binary(), []string{`imports "env.socket"`, "use only"}},
		"unknown WASI":    {importing(wasi, "sock_open").Binary(), []string{"sock_open", "does not offer"}},
		"the meter":       {importing("postern:meter", "tick").Binary(), []string{"does not offer"}},
		"mistyped import": {importing("postern", "log").Binary(), []string{"signature mismatch"}},
		"missing export":  {exports("postern_abi_v1").Binary(), []string{"does not export the function postern_buffer"}},
		"mistyped export": {exports("postern_abi_v1", "postern_buffer").Binary(), []string{"has the type () -> ()", "requires (i32) -> (i32)"}},
		"invalid code":    {w.Module{Decide: w.Drop}.Binary(), []string{"not valid WASM"}},
		"large memory":    {w.Module{Pages: 65536}.Binary(), []string{"starts with 4096Mi", "memory-limit of 16Mi"}},
		"endless init":    {w.Module{Initialize: w.Spin}.Binary(), []string{"does not start", "timeout"}},
		"endless start":   {w.Module{Initialize: w.Spin, Sections: map[byte]string{w.StartSection: "\x01"}}.Binary(), []string{"does not start", "timeout"}},
		"refusal":         {w.Module{Data: refusal, Configure: w.Span(0, len(refusal))}.Binary(), []string{"refuses its settings: port is required"}},
		"odd refusal":     {w.Module{Data: "no", Configure: w.Span(0, 2)}.Binary(), []string{"answer to its settings is invalid"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, err := sandbox.Load(t.Context(), c.binary, options())
			wantError(t, err, c.want...)
		})
	}
}

func TestSettingsForAModuleWithoutAnyAreRefused(t *testing.T) {
	o := options()
	o.Settings = []byte(`{"a":1}`)
	if _, err := sandbox.Load(t.Context(), w.Module{}.Binary(), o); !errors.Is(err, sandbox.ErrSettings) {
		t.Errorf("got %v", err)
	}
}

func TestAModuleCannotFloodOrForgeTheLog(t *testing.T) {
	var log bytes.Buffer
	o := options()
	o.Timeout, o.Log = time.Minute, slog.New(slog.NewTextHandler(&log, nil))
	m := w.Module{Data: "hello\nlevel=ERROR \x1b[2J", Imports: []w.Import{{Module: "postern", Name: "log", Type: w.TypeLog}}}
	m.Decide = strings.Repeat(w.Const(2)+w.Const(0)+w.Const(60_000)+w.Call(0), 2000) + w.Pass
	if _, err := mustLoad(t, m, o).Decide(nil, time.Minute); err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(strings.TrimSpace(log.String()), "\n")
	if len(lines) < 100 || len(lines) > 1000 {
		t.Errorf("%d of 2000 lines were written", len(lines))
	}
	for _, line := range lines {
		if len(line) > 1200 || !strings.Contains(line, `level=WARN msg="Policy says" text="hello level=ERROR ?[2J`) {
			t.Fatalf("got the line %q", line)
		}
	}
}

// echo answers with the request.
var echo = w.Module{Decide: w.Span(w.BufferAddress, 0) + w.Argument + "\xad\x84"} // extend, or

func TestConcurrentCallersGetTheirOwnAnswers(t *testing.T) {
	o := options()
	o.Timeout = time.Minute
	module := mustLoad(t, echo, o)
	var callers sync.WaitGroup
	for caller := range 32 {
		callers.Go(func() {
			for i := range 300 {
				want := sdk.Deny(fmt.Sprint(caller, " ", i))
				if got, err := module.Decide(want.AppendWire(nil), time.Minute); err != nil || got.Decision != want {
					t.Errorf("got %s, %v; want %s", got, err, want)
					return
				}
			}
		})
	}
	callers.Wait()
	module.Close()
	if _, err := module.Decide(nil, time.Minute); !errors.Is(err, sandbox.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}

func TestADamagedCacheIsNotTheModulesFault(t *testing.T) {
	o := options()
	o.CacheDir = filepath.Join(t.TempDir(), "cache")
	mustLoad(t, echo, o)
	files, _ := filepath.Glob(filepath.Join(o.CacheDir, "*", "*"))
	if len(files) != 1 {
		t.Fatalf("the cache holds %v", files)
	}
	if err := os.Truncate(files[0], 40); err != nil {
		t.Fatal(err)
	}
	if got, err := mustLoad(t, echo, o).Decide(sdk.Deny("").AppendWire(nil), time.Minute); err != nil || got.Action != sdk.ActionDeny {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestCompilingIsBoundedAndCanBeCancelled(t *testing.T) {
	t.Parallel()
	_, err := sandbox.Load(t.Context(), w.SlowToCompile(), options())
	wantError(t, err, "would cost too much to compile: more than")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := sandbox.Load(ctx, w.SlowToCompile(), options()); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestTheCompilersVerdictReachesTheCaller(t *testing.T) {
	o := options()
	o.CacheDir = filepath.Join(t.TempDir(), "cache")
	long := strings.Repeat(w.Argument+w.Drop, 2000)
	_, err := sandbox.Load(t.Context(), w.Module{Decide: long + w.Drop}.Binary(), o)
	wantError(t, err, "not valid WASM")

	mustLoad(t, w.Module{Decide: long + w.Pass}, o)
	if files, _ := filepath.Glob(filepath.Join(o.CacheDir, "*", "*")); len(files) != 1 {
		t.Errorf("the server did not use the compiler's work: the cache holds %v", files)
	}
}
