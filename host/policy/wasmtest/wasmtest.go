// Package wasmtest assembles tiny policy modules for tests. They compile in no
// time, and can misbehave in ways that no compiler would let them.
package wasmtest

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/wire"
)

// Instructions, for writing a module's code.
const (
	Unreachable = "\x00"
	Block       = "\x02\x40"
	Loop        = "\x03\x40"
	If          = "\x04\x40"
	End         = "\x0b"
	Again       = "\x0c\x00" // br 0
	BranchIf    = "\x0d\x00"
	Return      = "\x0f"
	Drop        = "\x1a"
	Argument    = "\x20\x00"
	Subtract    = "\x6b"
	Grow        = "\x40\x00"
	Fill        = "\xfc\x0b\x00"

	// Pass ends postern_decide with the empty answer.
	Pass = "\x42\x00"
	// Spin never ends.
	Spin = Loop + Again + End
)

// Section identifiers, for [Module.Sections].
const (
	TypeSection     = 1
	ImportSection   = 2
	FunctionSection = 3
	TableSection    = 4
	MemorySection   = 5
	GlobalSection   = 6
	ExportSection   = 7
	StartSection    = 8
	ElementSection  = 9
	CodeSection     = 10
	DataSection     = 11
)

// The types that a module has.
const (
	TypeNothing = iota // () -> ()
	TypeBuffer         // (i32) -> i32
	TypeDecide         // (i32) -> i64
	TypeLog            // (i32, i32, i32) -> ()
	TypeHelper         // (i32) -> ()
	TypeRandom         // (i32, i32) -> i32
)

// BufferAddress is where a module takes messages. Its Data lies at 0.
const BufferAddress = 1 << 16

// Import is a function that a module imports.
type Import struct {
	Module, Name string
	Type         byte
}

// Module describes a policy. The zero value passes every request.
type Module struct {
	// Decide is the code of postern_decide, and Locals its count of i32 locals.
	Decide string
	Locals uint32
	// Configure is the code of postern_configure, which is left out if this is empty.
	Configure string
	// Rank is the code of postern_rank, which is left out if this is empty. It cannot be set with Configure.
	Rank string
	// Initialize is the code of _initialize.
	Initialize string
	// Helper is the code of a function of TypeHelper, whose index is len(Imports).
	Helper  string
	Imports []Import
	Data    string
	Pages   uint32 // of memory; at least 2
	Version string // the marker export, if not postern_abi_v1
	// Sections replace or add the content of whole sections.
	Sections map[byte]string
}

// Answering returns a module that always gives one decision.
func Answering(d sdk.Decision) Module { return Replying(string(d.AppendWire(nil))) }

// Replying returns a module that always answers with the given bytes.
func Replying(answer string) Module { return Module{Data: answer, Decide: Span(0, len(answer))} }

// AnsweringPort returns a module that gives d for one asked port, and passes the rest.
func AnsweringPort(port uint16, d sdk.Decision) Module {
	m := Answering(d)
	m.Decide = AskedPortIs(port) + If + m.Decide + Return + End + Pass
	return m
}

// AskedPortIs is code that leaves whether the request is for that port.
func AskedPortIs(port uint16) string {
	// The host writes the host's name first, and the asked port next.
	return Const(BufferAddress) + "\x28\x00\x02" + "\x2f\x00" + Number(BufferAddress+2*wire.HeaderSize) + Const(int32(port)) + "\x46"
}

// Span is code that leaves the address and length of an answer.
func Span(address, length int) string { return "\x42" + signed(int64(address)<<32|int64(length)) }

// Const is code that leaves an i32.
func Const(v int32) string { return "\x41" + signed(int64(v)) }

// Call is code that calls a function.
func Call(index uint32) string { return "\x10" + Number(index) }

// Number encodes a count or an index.
func Number(v uint32) string { return string(binary.AppendUvarint(nil, uint64(v))) }

func signed(v int64) string {
	var b []byte
	for ; v < -64 || v > 63; v >>= 7 {
		b = append(b, byte(v)|0x80)
	}
	return string(append(b, byte(v)&0x7f))
}

// Sized puts the length before content.
func Sized(content string) string { return Number(uint32(len(content))) + content }

// Vector puts the count before items.
func Vector(items ...string) string {
	out := []byte(Number(uint32(len(items))))
	for _, item := range items {
		out = append(out, item...)
	}
	return string(out)
}

// Binary assembles the module.
func (m Module) Binary() []byte {
	var imports []string
	for _, i := range m.Imports {
		imports = append(imports, Sized(i.Module)+Sized(i.Name)+"\x00"+string(i.Type))
	}
	export := func(name string, index int) string { return Sized(name) + "\x00" + Number(uint32(len(imports)+index)) }
	exports := []string{Sized("memory") + "\x02\x00", export(cmp.Or(m.Version, "postern_abi_v1"), 1), export("_initialize", 1), export("postern_buffer", 2), export("postern_decide", 3)}
	if m.Configure != "" {
		exports = append(exports, export("postern_configure", 4))
	}
	if m.Rank != "" {
		exports = append(exports, export("postern_rank", 4))
	}
	body := func(locals uint32, code string) string { return Sized(Vector(Number(locals)+"\x7f") + code + End) }
	sections := map[byte]string{
		TypeSection: Vector("\x60\x00\x00", "\x60\x01\x7f\x01\x7f", "\x60\x01\x7f\x01\x7e",
			"\x60\x03\x7f\x7f\x7f\x00", "\x60\x01\x7f\x00", "\x60\x02\x7f\x7f\x01\x7f"),
		ImportSection:   Vector(imports...),
		FunctionSection: Sized(string([]byte{TypeHelper, TypeNothing, TypeBuffer, TypeDecide, TypeDecide})),
		MemorySection:   Vector("\x00" + Number(max(m.Pages, 2))),
		ExportSection:   Vector(exports...),
		CodeSection: Vector(body(0, m.Helper), body(0, m.Initialize), body(0, Const(BufferAddress)),
			body(m.Locals, cmp.Or(m.Decide, Pass)), body(0, cmp.Or(m.Configure, m.Rank, Pass))),
		DataSection: Vector("\x00" + Const(0) + End + Sized(m.Data)),
	}
	out := []byte("\x00asm\x01\x00\x00\x00")
	for id := byte(TypeSection); id <= DataSection; id++ {
		content, ok := m.Sections[id]
		if !ok {
			content, ok = sections[id]
		}
		if ok {
			out = slices.Concat(out, []byte{id}, []byte(Sized(content)))
		}
	}
	return out
}
