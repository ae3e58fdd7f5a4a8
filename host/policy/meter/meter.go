// Package meter checks an untrusted WASM binary, and makes it safe to run.
//
// It refuses a module that would plainly cost too much to compile, and rewrites the
// rest so that it calls the host after every slice of work. wazero's own
// deadline is checked only in loops: a module that recurses widely, or repeats
// memory.fill, escapes it, and stalls the garbage collector of the whole process.
package meter

import (
	"bytes"
	"errors"
	"fmt"
)

// What the host must provide to, and may use of, a rewritten module.
const (
	// TickModule and TickName are an import of type (stack i32) -> (fuel i32).
	// It gets an estimate of the call stack in bytes, and returns how much may
	// run before the next tick, in bytes of code. It stops the module by panicking.
	TickModule = "postern:meter"
	TickName   = "tick"
	// StackGlobal is an exported i32 that the host zeroes before each call.
	StackGlobal = "postern:stack"
)

// MaxSize is the largest module, in bytes.
const MaxSize = 16 << 20

// wazero allocates by these counts, whether or not the file holds that much.
const (
	maxTypes        = 2_000
	maxParams       = 64
	maxResults      = 8
	maxImports      = 100
	maxFunctions    = 50_000
	maxTableSize    = 100_000
	maxGlobals      = 100
	maxExports      = 1_000
	maxElements     = 1_000
	maxDataSegments = 200_000
	maxLocals       = 2_000
	maxName         = 256
)

// MaxCost bounds [Module.Cost].
const MaxCost = 24_000_000

// The kinds of refusal that callers tell apart.
var (
	ErrNotWASM   = errors.New("it is not a WASM module")
	ErrTooLarge  = fmt.Errorf("it is larger than the limit of %d MiB; strip it, or import less", MaxSize>>20)
	ErrMalformed = errors.New("it is damaged or incomplete")
	ErrTooCostly = errors.New("it would cost too much to compile")
)

// Module is a checked module.
type Module struct {
	// Binary is the rewritten module, without its custom sections.
	Binary []byte
	// Imports and Exports are the module's own; it can import only functions.
	Imports []Import
	Exports []string
	// Memory is the size that its memory starts with, in bytes.
	Memory int64
	// Cost estimates the work of compiling it. A byte of ordinary code counts one.
	Cost uint64
}

// Import names an imported function.
type Import struct{ Module, Name string }

func (i Import) String() string { return i.Module + "." + i.Name }

const (
	magic  = "\x00asm"
	header = magic + "\x01\x00\x00\x00"
)

// Rewrite checks binary and returns it with a meter built in. It takes time and
// memory in proportion to the binary's length, whatever that declares.
func Rewrite(binary []byte) (*Module, error) {
	switch {
	case len(binary) > MaxSize:
		return nil, ErrTooLarge
	case len(binary) < len(header) && bytes.HasPrefix([]byte(header), binary):
		return nil, fmt.Errorf("%w: it has only %d bytes", ErrMalformed, len(binary))
	case !bytes.HasPrefix(binary, []byte(magic)):
		return nil, ErrNotWASM
	case !bytes.HasPrefix(binary, []byte(header)):
		return nil, errors.New("it is a WASM component, not a core module; build it for wasip1, not wasip2")
	}
	contents, err := split(binary[len(header):])
	if err != nil {
		return nil, err
	}
	var w rewriter
	w.Binary = append(make([]byte, 0, len(binary)+len(binary)/4), header...)
	for _, s := range sections {
		content, present := contents[s.id]
		if !present && !s.always {
			continue
		}
		if !present {
			content = []byte{0}
		}
		r := &reader{rest: content}
		rewritten := s.rewrite(&w, r)
		if len(r.rest) > 0 {
			r.malformed("section %d is longer than its content", s.id)
		}
		if r.err != nil {
			return nil, r.err
		}
		w.Binary = appendSized(append(w.Binary, s.id), rewritten)
	}
	return &w.Module, nil
}

// split returns the content of each section but the custom ones.
func split(binary []byte) (map[byte][]byte, error) {
	contents := map[byte][]byte{}
	r := &reader{rest: binary}
	for len(r.rest) > 0 {
		id := r.byte()
		content := r.take(r.u32())
		_, repeated := contents[id]
		switch {
		case id == sectionCustom:
		case id == sectionTag:
			r.unsupported("exceptions")
		case id > sectionTag || repeated:
			r.malformed("section %d is unknown or repeated", id)
		default:
			contents[id] = content
		}
	}
	return contents, r.err
}
