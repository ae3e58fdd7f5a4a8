package sandbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"
	"github.com/tetratelabs/wazero/experimental"
	"github.com/tetratelabs/wazero/imports/wasi_snapshot_preview1"

	"github.com/postern-project/postern/host/policy/meter"
	"github.com/postern-project/postern/sdk"
)

// instanceKey finds, in a call's context, the instance that is calling.
type instanceKey struct{}

func caller(ctx context.Context) *instance { return ctx.Value(instanceKey{}).(*instance) }

// offerImports adds all that a module can call. WASI is there because language
// runtimes need it to start; an instance is given no file, socket or variable.
func offerImports(ctx context.Context, host wazero.Runtime) error {
	// The meter cannot see what a host function costs, so each reads the clock.
	ctx = experimental.WithFunctionListenerFactory(ctx, experimental.FunctionListenerFactoryFunc(
		func(api.FunctionDefinition) experimental.FunctionListener {
			return experimental.FunctionListenerFunc(checkTime)
		}))
	i32 := api.ValueTypeI32
	_, meterErr := host.NewHostModuleBuilder(meter.TickModule).NewFunctionBuilder().
		WithGoModuleFunction(api.GoModuleFunc(tick), []api.ValueType{i32}, []api.ValueType{i32}).
		Export(meter.TickName).Instantiate(ctx)
	_, logErr := host.NewHostModuleBuilder("postern").NewFunctionBuilder().
		WithGoModuleFunction(api.GoModuleFunc(writeLog), []api.ValueType{i32, i32, i32}, nil).
		Export("log").Instantiate(ctx)
	_, wasiErr := wasi_snapshot_preview1.Instantiate(ctx, host)
	return errors.Join(meterErr, logErr, wasiErr)
}

func checkTime(ctx context.Context, _ api.Module, _ api.FunctionDefinition, _ []uint64, _ experimental.StackIterator) {
	if in := caller(ctx); in.budget.exhausted(time.Now()) {
		in.stop(fmt.Errorf("it ran past its timeout of %s", in.budget.limit))
	}
}

func tick(ctx context.Context, _ api.Module, stack []uint64) {
	if api.DecodeU32(stack[0]) > maxStack {
		caller(ctx).stop(errors.New("it recursed too deeply and overflowed its stack"))
	}
	// Go cannot preempt machine code, and would let a slow call keep its core for 10 ms at a time.
	if caller(ctx).budget.spent >= slowCall {
		runtime.Gosched()
	}
	stack[0] = fuelSlice
}

func writeLog(ctx context.Context, guest api.Module, stack []uint64) {
	in := caller(ctx)
	text, ok := guest.Memory().Read(api.DecodeU32(stack[1]), api.DecodeU32(stack[2]))
	if !ok {
		in.stop(errors.New("it logged text that lies outside its memory"))
	}
	in.log.write(sdk.Level(api.DecodeU32(stack[0])), text)
}
