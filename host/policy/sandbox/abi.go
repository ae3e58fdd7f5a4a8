package sandbox

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"

	"github.com/postern-project/postern/host/policy/meter"
)

// ABIVersion is the version of the ABI that this host runs.
const ABIVersion = 1

const (
	exportVersion    = "postern_abi_v"
	exportBuffer     = "postern_buffer"
	exportConfigure  = "postern_configure"
	exportDecide     = "postern_decide"
	exportRank       = "postern_rank"
	exportInitialize = "_initialize"
	exportCommand    = "_start"
	exportMemory     = "memory"

	// BuildCommand builds a policy that is written in Go.
	BuildCommand = "GOOS=wasip1 GOARCH=wasm go build -buildmode=c-shared"
)

var exportTypes = []struct {
	name, signature string
	required        bool
}{
	{exportBuffer, "(i32) -> (i32)", true},
	{exportDecide, "(i32) -> (i64)", true},
	{exportRank, "(i32) -> (i64)", false},
	{exportConfigure, "(i32) -> (i64)", false},
	{exportInitialize, "() -> ()", false},
}

// checkBinary refuses, without compiling it, a file that is no policy for this host.
func checkBinary(binary []byte) (*meter.Module, error) {
	m, err := meter.Rewrite(binary)
	switch {
	case errors.Is(err, meter.ErrNotWASM):
		return nil, fmt.Errorf("%w; build it with %s", err, BuildCommand)
	case errors.Is(err, meter.ErrMalformed):
		return nil, fmt.Errorf("%w; copy or build it again", err)
	case err != nil:
		return nil, err
	}
	if err := checkVersion(m); err != nil {
		return nil, err
	}
	if slices.Contains(m.Exports, exportCommand) && !slices.Contains(m.Exports, exportInitialize) {
		return nil, errors.New("it is a program, not a library; build it with -buildmode=c-shared (Go), -mexec-model=reactor (C) or as a cdylib (Rust)")
	}
	if !slices.Contains(m.Exports, exportMemory) {
		return nil, errors.New(`it does not export its memory as "memory"`)
	}
	return m, nil
}

func checkVersion(m *meter.Module) error {
	newest := 0
	for _, name := range m.Exports {
		if number, ok := strings.CutPrefix(name, exportVersion); ok {
			version, _ := strconv.Atoi(number)
			if version == ABIVersion {
				return nil
			}
			newest = max(newest, version)
		}
	}
	switch {
	case newest > ABIVersion:
		return fmt.Errorf("it needs ABI version %d and this Postern runs version %d; upgrade Postern, or build the module with this version's SDK", newest, ABIVersion)
	case slices.ContainsFunc(m.Imports, func(i meter.Import) bool { return i.Module == "gojs" }):
		return errors.New("it was built for a browser; build it with " + BuildCommand)
	}
	return fmt.Errorf("it is not a Postern policy, since it does not export %s%d; in Go, call sdk.Register and build with %s", exportVersion, ABIVersion, BuildCommand)
}

// checkImports refuses an import that none of the runtime's host modules offers.
func checkImports(runtime wazero.Runtime, imports []meter.Import) error {
	for _, i := range imports {
		host := runtime.Module(i.Module)
		if i.Module == meter.TickModule || host == nil || host.ExportedFunctionDefinitions()[i.Name] == nil {
			return fmt.Errorf("it imports %q, which Postern does not offer; use only postern.log and WASI preview 1, or upgrade Postern", i)
		}
	}
	return nil
}

func checkExports(compiled wazero.CompiledModule) error {
	if compiled.ExportedMemories()[exportMemory] == nil {
		return errors.New(`its export "memory" is not a memory`)
	}
	functions := compiled.ExportedFunctions()
	for _, want := range exportTypes {
		f := functions[want.name]
		switch {
		case f == nil && want.required:
			return fmt.Errorf("it does not export the function %s, which the ABI requires", want.name)
		case f != nil && signature(f) != want.signature:
			return fmt.Errorf("its %s has the type %s, and the ABI requires %s", want.name, signature(f), want.signature)
		}
	}
	return nil
}

func signature(f api.FunctionDefinition) string {
	list := func(types []api.ValueType) string {
		names := make([]string, len(types))
		for i, t := range types {
			names[i] = api.ValueTypeName(t)
		}
		return "(" + strings.Join(names, ", ") + ")"
	}
	return list(f.ParamTypes()) + " -> " + list(f.ResultTypes())
}
