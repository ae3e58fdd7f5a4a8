package sandbox

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"
	"github.com/tetratelabs/wazero/experimental"
	"github.com/tetratelabs/wazero/sys"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/policy/meter"
	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/wire"
)

const (
	// startTimeout is for _initialize, and again for postern_configure.
	startTimeout = time.Second
	minBuffer    = 4 << 10
	maxReply     = 64 << 10
	maxRefusal   = 1024
)

// instance is one running copy of a module. It serves one call at a time.
type instance struct {
	ctx    context.Context // leads host functions back here; it never ends
	log    *moduleLog
	guest  api.Module
	memory memory

	buffer, decide api.Function
	rank           api.Function // nil if there is none
	stackDepth     api.MutableGlobal
	input          uint32 // where the guest takes messages
	inputSize      int

	// The state of the current call.
	values  [1]uint64
	budget  budget
	output  output
	stopped error
}

func (m *Module) instantiate() (*instance, error) {
	in := &instance{log: m.log, memory: memory{limit: uint64(m.options.MemoryLimit)}}
	in.ctx = context.WithValue(context.Background(), instanceKey{}, in)
	config := wazero.NewModuleConfig().WithName("").WithStartFunctions().
		WithStdout(&in.output).WithStderr(&in.output).
		WithSysWalltime().WithSysNanotime().WithRandSource(rand.Reader)
	in.begin(startTimeout)
	var err error
	if in.guest, err = m.engine.InstantiateModule(experimental.WithMemoryAllocator(in.ctx, &in.memory), m.compiled, config); err != nil {
		return nil, fmt.Errorf("it does not start: %w", in.cause(err))
	}
	in.buffer, in.decide = in.guest.ExportedFunction(exportBuffer), in.guest.ExportedFunction(exportDecide)
	in.rank = in.guest.ExportedFunction(exportRank)
	in.stackDepth = in.guest.ExportedGlobal(meter.StackGlobal).(api.MutableGlobal)
	if initialize := in.guest.ExportedFunction(exportInitialize); initialize != nil {
		if _, err = in.call(initialize, 0); err != nil {
			err = fmt.Errorf("it does not start: %w", err)
		}
	}
	if err == nil {
		err = in.configure(m.options.Settings)
	}
	if err != nil {
		in.close()
		return nil, err
	}
	return in, nil
}

func (in *instance) configure(settings []byte) error {
	if len(settings) == 0 {
		settings = []byte("{}")
	}
	configure := in.guest.ExportedFunction(exportConfigure)
	if configure == nil {
		if string(settings) != "{}" {
			return fmt.Errorf("%w: this policy takes no settings", ErrSettings)
		}
		return nil
	}
	reply, err := in.exchange(configure, wire.Append(nil, wire.TagSettings, string(settings)), startTimeout)
	if err != nil {
		return fmt.Errorf("it failed on its settings: %w", err)
	}
	records := wire.NewReader(string(reply))
	for records.Next() {
		switch {
		case records.Tag == wire.TagRefusal:
			return fmt.Errorf("%w: %s", ErrSettings, plaintext.Line(records.Value(), maxRefusal))
		case !records.Tag.Optional():
			return fmt.Errorf("it answered its settings with record %d, which is unknown to this version", records.Tag)
		}
	}
	if records.Err() != nil {
		return fmt.Errorf("its answer to its settings is invalid: %w", records.Err())
	}
	return nil
}

// exchange hands a message to f. The reply is valid until the next call.
func (in *instance) exchange(f api.Function, message []byte, timeout time.Duration) ([]byte, error) {
	in.begin(timeout)
	if in.inputSize == 0 || len(message) > in.inputSize {
		size := max(len(message)+len(message)/4, minBuffer)
		address, err := in.call(in.buffer, uint64(size))
		if err != nil {
			return nil, err
		}
		if in.input, in.inputSize = uint32(address), size; in.input == 0 {
			return nil, fmt.Errorf("it has no room for a message of %d bytes", len(message))
		}
	}
	memory := in.guest.Memory()
	if !memory.Write(in.input, message) {
		return nil, errors.New("its buffer lies outside its memory")
	}
	span, err := in.call(f, uint64(len(message)))
	if err != nil {
		return nil, err
	}
	reply, ok := memory.Read(uint32(span>>32), uint32(span))
	switch {
	case !ok:
		return nil, errors.New("its answer lies outside its memory")
	case len(reply) > maxReply:
		return nil, fmt.Errorf("its answer is longer than %s", FormatSize(maxReply))
	}
	return reply, nil
}

func (in *instance) begin(timeout time.Duration) {
	in.budget, in.memory.refused = budget{limit: timeout}, false
}

func (in *instance) call(f api.Function, argument uint64) (uint64, error) {
	in.stackDepth.Set(0)
	in.values[0] = argument
	err := f.CallWithStack(in.ctx, in.values[:])
	if err != nil {
		err = in.cause(err)
	}
	for line := range bytes.Lines(in.output.text) {
		if line = bytes.TrimSpace(line); len(line) > 0 {
			in.log.write(sdk.LevelInfo, line)
		}
	}
	in.output.text = in.output.text[:0]
	return in.values[0], err
}

// stop unwinds the module from inside a host function.
func (in *instance) stop(cause error) {
	in.stopped = cause
	panic(cause)
}

// cause turns wazero's error for a failed call into one that an operator can act on.
func (in *instance) cause(err error) error {
	if in.memory.refused {
		return fmt.Errorf("it reached its memory-limit of %s", FormatSize(int64(in.memory.limit)))
	}
	if in.stopped != nil {
		return in.stopped
	}
	for line := range bytes.Lines(in.output.text) {
		if bytes.Contains(line, []byte("panic")) || bytes.HasPrefix(line, []byte("fatal error")) {
			return fmt.Errorf("it crashed: %s", firstLine(string(line)))
		}
	}
	if exit, ok := errors.AsType[*sys.ExitError](err); ok {
		return fmt.Errorf("it exited with status %d", exit.ExitCode())
	}
	return fmt.Errorf("it crashed: %s", firstLine(err.Error()))
}

func (in *instance) close() { _ = in.guest.Close(context.Background()) }
