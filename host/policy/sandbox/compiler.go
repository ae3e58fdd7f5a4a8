package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"syscall"
	"time"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"
	"github.com/tetratelabs/wazero/experimental"

	"github.com/postern-project/postern/host/policy/meter"
)

// wazero's compiler cannot be interrupted, and some code costs it a thousand
// times more per byte than other code. So an untrusted module is first compiled
// by a copy of this program that ends itself at these limits. It leaves the
// machine code in the cache, where the server finds it.
type compileLimits struct {
	cpu    time.Duration
	memory int64
}

// limitsFor leaves room for Go's output on a slow machine, and little for a tiny module.
func limitsFor(binary []byte) compileLimits {
	size := int64(len(binary))
	return compileLimits{2*time.Second + 5*time.Second*time.Duration(size)>>20, 256<<20 + 48*size}
}

const (
	// inProcessCost is so little that no shape of code makes it worth a process.
	inProcessCost = 4096

	// More than one is for the child alone, since a worker's panic cannot be recovered.
	compileWorkers = 2

	compilerName = "postern-policy-compiler"
	// compiledMark, in a module's cache, holds the hash of the metered form that compiled within the limits.
	compiledMark = "compiled"

	exitTooSlow, exitTooLarge, exitInvalid = 10, 11, 12
)

// Doing this in init makes any program that can load a module its own compiler, tests included.
func init() {
	if len(os.Args) == 2 && os.Args[0] == compilerName {
		os.Exit(runCompiler(os.Args[1]))
	}
}

// engine is a wazero runtime with a cache of its own, so that closing it frees everything.
type engine struct {
	wazero.Runtime
	cache wazero.CompilationCache
}

// engineMu guards wazero's own version, which it looks up and stores without a lock.
var engineMu sync.Mutex

// newEngine does without a cache on disk if cacheDir is empty or unusable.
func newEngine(cacheDir string) *engine {
	engineMu.Lock()
	defer engineMu.Unlock()
	e := &engine{cache: wazero.NewCompilationCache()}
	if cacheDir != "" {
		if onDisk, err := wazero.NewCompilationCacheWithDir(cacheDir); err == nil {
			e.cache = onDisk
		}
	}
	e.Runtime = wazero.NewRuntimeWithConfig(context.Background(), wazero.NewRuntimeConfig().
		WithCoreFeatures(api.CoreFeaturesV2.SetEnabled(api.CoreFeatureSIMD, false)).
		WithDebugInfoEnabled(false).WithCompilationCache(e.cache))
	return e
}

func (e *engine) close() {
	_ = e.Runtime.Close(context.Background())
	_ = e.cache.Close(context.Background())
}

// compile returns a new engine with the module compiled in it.
func compile(ctx context.Context, binary []byte, cacheDir string) (e *engine, compiled wazero.CompiledModule, err error) {
	e = newEngine(cacheDir)
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the compiler failed: %v", cause)
		}
		if err != nil {
			e.close()
		}
	}()
	compiled, err = e.CompileModule(ctx, binary)
	return e, compiled, err
}

// compileDespiteCache is compile, but a damaged cache or a full disk does not fail the module.
func compileDespiteCache(ctx context.Context, binary []byte, cacheDir string) (*engine, wazero.CompiledModule, error) {
	e, compiled, err := compile(ctx, binary, cacheDir)
	if err != nil && cacheDir != "" {
		_ = os.RemoveAll(cacheDir)
		e, compiled, err = compile(ctx, binary, "")
	}
	if err != nil {
		return nil, nil, fmt.Errorf("it is not valid WASM (%s); copy or build it again", firstLine(err.Error()))
	}
	return e, compiled, nil
}

// compileInChild returns nil once the module is known to compile within the limits.
func compileInChild(ctx context.Context, checked *meter.Module, cacheDir string) error {
	mark, sum := filepath.Join(cacheDir, compiledMark), Sum(checked.Binary)
	if marked, _ := os.ReadFile(mark); string(marked) == sum && cacheDir != "" || checked.Cost <= inProcessCost {
		return nil
	}
	limits := limitsFor(checked.Binary)
	var stderr output
	cmd := exec.CommandContext(ctx, self(), cacheDir)
	cmd.Args[0], cmd.Env = compilerName, []string{}
	cmd.Stdin, cmd.Stderr = bytes.NewReader(checked.Binary), &stderr
	err := cmd.Run()
	switch code := cmd.ProcessState.ExitCode(); {
	case err == nil:
		if cacheDir != "" {
			_ = os.WriteFile(mark, []byte(sum), 0o600) // without it, the next load only takes longer
		}
		return nil
	case code == exitTooSlow:
		return fmt.Errorf("%w: more than %s of CPU time; make its functions smaller", meter.ErrTooCostly, limits.cpu.Round(time.Second))
	case code == exitTooLarge:
		return fmt.Errorf("%w: more than %s of memory; make its functions smaller", meter.ErrTooCostly, FormatSize(limits.memory))
	case code == exitInvalid:
		return errors.New(string(stderr.text))
	}
	return fmt.Errorf("the process that compiles it failed (%w) %s", err, firstLine(string(stderr.text)))
}

// self returns this very program, on Linux even after an upgrade has replaced its file.
func self() string {
	if path, err := os.Executable(); err == nil && runtime.GOOS != "linux" {
		return path
	}
	return "/proc/self/exe"
}

func runCompiler(cacheDir string) (exitCode int) {
	binary, err := io.ReadAll(os.Stdin)
	if err == nil {
		go limitsFor(binary).enforce()
		_, _, err = compileDespiteCache(experimental.WithCompilationWorkers(context.Background(), compileWorkers), binary, cacheDir)
	}
	if err != nil {
		fmt.Fprint(os.Stderr, err)
		return exitInvalid
	}
	return 0
}

// enforce ends the process once it is over a limit. It goes by CPU time, so that
// a busy host refuses no module that an idle one takes.
func (l compileLimits) enforce() {
	// Garbage must not count against the module.
	debug.SetMemoryLimit(l.memory * 3 / 4)
	var usage syscall.Rusage
	memory := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	for range time.Tick(10 * time.Millisecond) {
		if syscall.Getrusage(syscall.RUSAGE_SELF, &usage) == nil && time.Duration(usage.Utime.Nano()+usage.Stime.Nano()) > l.cpu {
			os.Exit(exitTooSlow)
		}
		if metrics.Read(memory); int64(memory[0].Value.Uint64()-memory[1].Value.Uint64()) > l.memory {
			os.Exit(exitTooLarge)
		}
	}
}
