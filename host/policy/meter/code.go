package meter

import (
	"fmt"
	"slices"
)

const (
	opUnreachable  = 0x00
	opNop          = 0x01
	opBlock        = 0x02
	opLoop         = 0x03
	opIf           = 0x04
	opElse         = 0x05
	opEnd          = 0x0b
	opBr           = 0x0c
	opBrIf         = 0x0d
	opBrTable      = 0x0e
	opReturn       = 0x0f
	opCall         = 0x10
	opCallIndirect = 0x11
	opDrop         = 0x1a
	opSelect       = 0x1b
	opSelectTyped  = 0x1c
	opLocalGet     = 0x20
	opLocalSet     = 0x21
	opLocalTee     = 0x22
	opGlobalGet    = 0x23
	opGlobalSet    = 0x24
	opTableGet     = 0x25
	opTableSet     = 0x26
	opFirstAccess  = 0x28
	opLastAccess   = 0x3e
	opMemorySize   = 0x3f
	opMemoryGrow   = 0x40
	opI32Const     = 0x41
	opI64Const     = 0x42
	opF32Const     = 0x43
	opF64Const     = 0x44
	opFirstNumeric = 0x45
	opI32Eq        = 0x46
	opI32LtS       = 0x48
	opI32Add       = 0x6a
	opI32Sub       = 0x6b
	opI32ShrU      = 0x76
	opLastNumeric  = 0xc4
	opRefNull      = 0xd0
	opRefIsNull    = 0xd1
	opRefFunc      = 0xd2
	opExtended     = 0xfc
	opSIMD         = 0xfd

	extLastTruncate = 7
	extMemoryInit   = 8
	extDataDrop     = 9
	extMemoryCopy   = 10
	extMemoryFill   = 11
	extTableInit    = 12
	extElemDrop     = 13
	extTableCopy    = 14
	extTableSize    = 16
	extTableFill    = 17
)

func (w *rewriter) codeSection(r *reader) []byte {
	n := r.count("functions", maxFunctions)
	if int(n) != len(w.functions) {
		r.malformed("it declares %d functions and holds %d", len(w.functions), n)
	}
	out := appendU32(make([]byte, 0, len(r.rest)+len(r.rest)/2), n)
	var buffer []byte
	for i := uint32(0); i < n && r.err == nil; i++ {
		b := body{rewriter: w, r: reader{rest: r.take(r.u32())}, out: buffer[:0]}
		if b.rewrite(w.params[w.functions[i]]); b.r.err != nil {
			r.fail(b.r.err)
		}
		out, buffer = appendSized(out, b.out), b.out
	}
	return out
}

// body rewrites one function. Its whole length is charged before its first branch
// or call, and at the head of each loop. Every other branch leads forward, so no
// instruction runs unpaid. It gains two locals, after its own.
type body struct {
	*rewriter
	r      reader
	out    []byte
	locals uint32
	charge uint32
	shape  shape

	charged  bool      // some charge stands before the current instruction
	depth    int64     // of the blocks around the current instruction
	dispatch *dispatch // the first in the function, if any
	tableAt  int       // where in out its local.get stands
}

func (b *body) stackLocal() uint32  { return b.locals }
func (b *body) lengthLocal() uint32 { return b.locals + 1 }

func (b *body) emit(op byte, index uint32) { b.out = appendU32(append(b.out, op), index) }

func (b *body) rewrite(params uint32) {
	r := &b.r
	size := uint32(len(r.rest))
	groups := r.count("groups of locals", maxLocals)
	mark, locals := r.rest, uint64(params)
	for range groups {
		locals += uint64(r.u32())
		r.valueType()
	}
	r.limit("locals in one function", locals, maxLocals)
	b.locals = uint32(locals)
	b.out = append(append(appendU32(b.out, groups+1), r.since(mark)...), 2, typeI32)

	frame := 64 + 16*b.locals
	b.charge = size + frame
	b.emit(opGlobalGet, b.stackGlobal())
	b.out = append(appendConst(b.out, frame), opI32Add)
	b.emit(opLocalSet, b.stackLocal())

	b.shape = shape{variables: locals, globals: uint64(b.globals)}
	cost := b.shape.cost()
	for len(r.rest) > 0 && b.Cost+cost <= MaxCost {
		b.instruction()
		b.shape.size = uint64(len(b.out))
		cost = b.shape.cost()
	}
	if b.tableAt > 0 {
		b.out = slices.Insert(b.out, b.tableAt, b.dispatch.comparisons()...)
	}
	if b.Cost += cost; b.Cost > MaxCost {
		r.fail(fmt.Errorf("%w: its code is too long, or has too many branches and locals in one function", ErrTooCostly))
	}
}

func (b *body) chargeBody() {
	b.charged = true
	b.emit(opGlobalGet, b.fuelGlobal())
	b.out = appendConst(b.out, b.charge)
	b.pay()
}

// chargeLength pays for a bulk instruction, whose length tops the stack.
func (b *body) chargeLength() {
	b.emit(opLocalTee, b.lengthLocal())
	b.emit(opGlobalGet, b.fuelGlobal())
	b.emit(opLocalGet, b.lengthLocal())
	b.out = append(b.out, opI32Const, 3, opI32ShrU)
	b.pay()
}

// pay takes the fuel and an amount off the stack, and ticks if that was the last.
func (b *body) pay() {
	b.out = append(b.out, opI32Sub)
	b.emit(opGlobalSet, b.fuelGlobal())
	b.emit(opGlobalGet, b.fuelGlobal())
	b.out = append(b.out, opI32Const, 0, opI32LtS, opIf, typeEmpty)
	b.emit(opLocalGet, b.stackLocal())
	b.emit(opCall, b.tick())
	b.emit(opGlobalSet, b.fuelGlobal())
	b.out = append(b.out, opEnd)
	b.shape.branches += 2
	b.shape.calls++
}

func (b *body) beforeCall() {
	b.emit(opLocalGet, b.stackLocal())
	b.emit(opGlobalSet, b.stackGlobal())
	b.shape.calls++
}

// instruction copies one instruction. It refuses any that it does not know,
// since it could not tell where the next one starts.
func (b *body) instruction() {
	r := &b.r
	mark := r.rest
	op := r.byte()
	// A function that opens with a loop, as Go's do, need not pay twice.
	if !b.charged && op != opBlock && op != opLoop && (op < opLocalGet || op > opGlobalGet) {
		b.chargeBody()
	}
	if op == opI32Const && b.jumpForward(mark) {
		return
	}
	switch op {
	case opCall:
		b.beforeCall()
		b.out = b.function(append(b.out, op), r)
		return
	case opRefFunc:
		b.out = b.function(append(b.out, op), r)
		return
	case opCallIndirect:
		b.beforeCall()
		b.typeIndex(r)
		r.u32()
	case opBlock, opLoop, opIf:
		empty := r.skip(typeEmpty)
		if !empty {
			b.blockType()
		}
		if b.depth++; op == opLoop && empty && b.dispatch == nil {
			b.dispatch = readDispatch(*r, b.depth)
		}
		b.shape.branches++
	case opEnd:
		if b.depth--; b.dispatch != nil {
			b.dispatch.open = min(b.dispatch.open, b.depth)
		}
	case opBr, opBrIf:
		r.u32()
		b.shape.branches++
	case opBrTable:
		for range r.count("branch targets", maxTableSize) + 1 {
			r.u32()
			b.shape.branches++
		}
	case opLocalGet, opLocalSet, opLocalTee:
		if b.dispatch != nil && b.tableAt == 0 {
			b.tableAt = len(b.out)
		}
		r.index("local", b.locals)
	case opGlobalGet, opGlobalSet:
		r.index("global", b.globals)
	case opExtended:
		b.extended()
	default:
		skipOperands(op, r)
	}
	b.out = append(b.out, r.since(mark)...)
	if op == opLoop {
		b.chargeBody()
	}
}

// jumpForward rewrites the three instructions from mark on, if they are such a jump of a [dispatch].
func (b *body) jumpForward(mark []byte) bool {
	r := &b.r
	label, ok := b.dispatch.shortcut(*r, b.depth)
	if ok {
		r.leb(5)
		r.byte()
		r.index("local", b.locals)
		r.byte()
		b.out = appendU32(append(b.out, r.since(mark)...), label)
		r.u32()
		b.shape.branches++
	}
	return ok
}

func (b *body) blockType() {
	switch r := &b.r; {
	case len(r.rest) > 0 && r.rest[0]&0xc0 == 0x40: // negative, so not an index
		r.valueType()
	default:
		b.typeIndex(r)
		b.shape.variables += maxParams + maxResults
	}
}

func (b *body) extended() {
	r := &b.r
	// One byte, as wazero reads it; a longer spelling is unknown below.
	switch op := r.byte(); op {
	case extMemoryInit:
		r.u32()
		firstMemory(r)
		b.chargeLength()
	case extMemoryCopy:
		firstMemory(r)
		firstMemory(r)
		b.chargeLength()
	case extMemoryFill:
		firstMemory(r)
		b.chargeLength()
	case extTableInit, extTableCopy:
		r.u32()
		r.u32()
		b.chargeLength()
	case extTableFill:
		r.u32()
		b.chargeLength()
	case extDataDrop, extElemDrop, extTableSize:
		r.u32()
	default:
		if op > extLastTruncate {
			r.unsupported(fmt.Sprintf("table.grow or the instruction 0xfc 0x%02x", op))
		}
	}
}

func firstMemory(r *reader) {
	if r.byte() != 0 {
		r.unsupported("several memories")
	}
}

// skipOperands steps over an instruction that the meter has no interest in.
func skipOperands(op byte, r *reader) {
	switch op {
	case opUnreachable, opNop, opElse, opReturn, opDrop, opSelect, opRefIsNull:
	case opSelectTyped:
		if r.byte() != 1 {
			r.malformed("a select has several types")
		}
		r.valueType()
	case opTableGet, opTableSet:
		r.u32()
	case opMemorySize, opMemoryGrow:
		firstMemory(r)
	case opI32Const, opI64Const, opF32Const, opF64Const, opRefNull:
		skipConstant(op, r)
	case opSIMD:
		r.unsupported("SIMD")
	default:
		if op >= opFirstAccess && op <= opLastAccess {
			r.index("alignment", 4)
			r.u32()
		} else if op < opFirstNumeric || op > opLastNumeric {
			r.unsupported(fmt.Sprintf("the instruction 0x%02x", op))
		}
	}
}

func skipConstant(op byte, r *reader) {
	switch op {
	case opI32Const:
		r.leb(5)
	case opI64Const:
		r.leb(10)
	case opF32Const:
		r.take(4)
	case opF64Const:
		r.take(8)
	case opRefNull:
		r.valueType()
	}
}
