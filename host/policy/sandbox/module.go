// Package sandbox runs one policy module on wazero, within limits on time and memory.
package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/tetratelabs/wazero"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy/meter"
)

var (
	// ErrClosed is returned by a module that has been closed.
	ErrClosed = errors.New("it has been unloaded")
	// ErrSettings is followed by the module's own words.
	ErrSettings = errors.New("it refuses its settings")
)

// Options are the limits and settings of a module.
type Options struct {
	Timeout     time.Duration // of one decision
	MemoryLimit int64         // of each instance, in bytes
	Settings    []byte        // a JSON object, or nil
	// CacheDir holds this module's machine code between runs, so nobody else may
	// be able to write there. Empty means no cache.
	CacheDir string
	// Trusted compiles it in this process, without limits.
	Trusted bool
	Log     *slog.Logger // gets the module's own lines
}

// Info describes a module's file.
type Info struct {
	ABI     int      `json:"abi"`
	SHA256  string   `json:"sha256"`
	Size    int      `json:"size"`
	Imports []string `json:"imports"`
	// CompileCost is the share of the limit on compile cost that it uses, from 0 to 1.
	CompileCost float64 `json:"compileCost"`
}

// Module is a loaded policy. It is safe for concurrent use.
type Module struct {
	options   Options
	engine    *engine
	compiled  wazero.CompiledModule
	log       *moduleLog
	selectors selectors
	pool      *pool
}

// Sum returns the SHA-256 of a module in the form that pins it.
func Sum(binary []byte) string {
	sum := sha256.Sum256(binary)
	return hex.EncodeToString(sum[:])
}

// Describe checks a module without compiling or running it.
func Describe(binary []byte) (Info, error) {
	checked, err := checkBinary(binary)
	if err != nil {
		return Info{}, err
	}
	info := Info{
		ABI: ABIVersion, SHA256: Sum(binary), Size: len(binary), Imports: []string{},
		CompileCost: float64(checked.Cost) / meter.MaxCost,
	}
	for _, i := range checked.Imports {
		info.Imports = append(info.Imports, i.String())
	}
	return info, nil
}

// Load checks and compiles a module, and proves that an instance starts and
// takes the settings. An error reads as a sentence about the module: "it imports…".
func Load(ctx context.Context, binary []byte, options Options) (*Module, error) {
	checked, err := checkBinary(binary)
	if err != nil {
		return nil, err
	}
	if checked.Memory > options.MemoryLimit {
		return nil, fmt.Errorf("it starts with %s of memory, above its memory-limit of %s", FormatSize(checked.Memory), FormatSize(options.MemoryLimit))
	}
	if !options.Trusted {
		if err := compileInChild(ctx, checked, options.CacheDir); err != nil {
			return nil, err
		}
	}
	m := &Module{options: options, log: newModuleLog(options.Log)}
	if m.engine, m.compiled, err = compileDespiteCache(ctx, checked.Binary, options.CacheDir); err != nil {
		return nil, err
	}
	m.pool = newPool(m.instantiate)
	if err := m.start(checked.Imports); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func (m *Module) start(imports []meter.Import) error {
	if err := offerImports(context.Background(), m.engine); err != nil {
		return err
	}
	if err := cmp.Or(checkImports(m.engine, imports), checkExports(m.compiled)); err != nil {
		return err
	}
	s, err := m.pool.acquire(0, 0)
	if err == nil {
		m.pool.release(s)
	}
	return err
}

// Call is one request to a module.
type Call struct {
	Request []byte // in its wire form
	// Key is the same for requests that differ only in their time. The module
	// remembers how long each key took, so that slow requests do not hold up quick ones.
	Key uint64
	// Limit shortens the module's timeout.
	Limit time.Duration
}

// Decide is [Module.Ask] for a caller that makes one call at a time, and so needs no key.
func (m *Module) Decide(request []byte, limit time.Duration) (Answer, error) {
	return m.Ask(Call{Request: request, Limit: limit})
}

// Ask puts a request to the module and checks the answer.
func (m *Module) Ask(call Call) (Answer, error) {
	timeout := min(m.options.Timeout, call.Limit)
	s, err := m.pool.acquire(call.Key, timeout+stallAllowance)
	if err != nil {
		return Answer{}, err
	}
	defer m.pool.release(s)
	reply, err := s.instance.exchange(s.instance.decide, call.Request, timeout)
	m.pool.costs.record(call.Key, s.instance.budget.spent)
	var answer Answer
	if err == nil {
		answer, err = m.readAnswer(reply)
	}
	if err != nil {
		s.discard()
	}
	return answer, err
}

// Close waits for the calls in progress and frees the module.
func (m *Module) Close() {
	m.pool.close()
	m.engine.close()
}

// FormatSize writes a count of bytes as memory-limit is written, rounded up.
func FormatSize(n int64) string {
	if n < 1<<20 {
		return fmt.Sprintf("%dKi", (n+1<<10-1)>>10)
	}
	return fmt.Sprintf("%dMi", (n+1<<20-1)>>20)
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return plaintext.Line(line, maxReason)
}
