//go:build linux

package lab

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
)

// Program is [Main] for a command that is not a test. Ctrl-C ends the context
// of the T that run gets; a failure after that is taken for a result of it.
func Program(run func(T), needs ...*Need) {
	os.Exit(dispatch(func() int {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
		defer stop()
		p := &program{ctx: ctx}
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			run(p)
		}()
		<-ended
		for _, cleanup := range slices.Backward(p.cleanups) {
			cleanup()
		}
		if p.Failed() {
			return 1
		}
		return 0
	}, needs))
}

type program struct {
	ctx    context.Context
	failed atomic.Bool

	mu       sync.Mutex
	cleanups []func()
}

func (p *program) Cleanup(cleanup func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, cleanup)
}

func (p *program) Fatalf(format string, args ...any) {
	if p.ctx.Err() == nil {
		p.failed.Store(true)
		p.Logf("Error: "+format, args...)
	}
	runtime.Goexit()
}

func (p *program) Context() context.Context         { return p.ctx }
func (p *program) Failed() bool                     { return p.failed.Load() }
func (p *program) Helper()                          {}
func (p *program) Logf(format string, args ...any)  { fmt.Fprintf(os.Stderr, format+"\n", args...) }
func (p *program) Name() string                     { return filepath.Base(os.Args[0]) }
func (p *program) Skipf(format string, args ...any) { p.Fatalf(format, args...) }
