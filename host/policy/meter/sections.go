package meter

import "fmt"

const (
	sectionCustom = 0
	sectionTag    = 13

	typeI32       = 0x7f
	typeF64       = 0x7c
	typeV128      = 0x7b
	typeFuncref   = 0x70
	typeExternref = 0x6f
	typeFunction  = 0x60
	typeEmpty     = 0x40

	kindFunction = 0
	kindGlobal   = 3

	pageSize = 64 << 10
)

// sections is in the order of the binary format. Those marked always are
// written even if the module lacks them.
var sections = []struct {
	id      byte
	always  bool
	rewrite func(*rewriter, *reader) []byte
}{
	{1, true, (*rewriter).typeSection},
	{2, true, (*rewriter).importSection},
	{3, false, (*rewriter).functionSection},
	{4, false, (*rewriter).tableSection},
	{5, false, (*rewriter).memorySection},
	{6, true, (*rewriter).globalSection},
	{7, true, (*rewriter).exportSection},
	{8, false, (*rewriter).startSection},
	{9, false, (*rewriter).elementSection},
	{12, false, (*rewriter).dataCountSection},
	{10, true, (*rewriter).codeSection},
	{11, false, (*rewriter).dataSection},
}

// rewriter adds one type, one import and two globals, each after the module's
// own. Only the import moves anything: every defined function's index grows by one.
type rewriter struct {
	Module
	params    []uint32 // of each type
	functions []uint32 // the type of each defined function
	globals   uint32
}

func (w *rewriter) tick() uint32        { return uint32(len(w.Imports)) }
func (w *rewriter) fuelGlobal() uint32  { return w.globals }
func (w *rewriter) stackGlobal() uint32 { return w.globals + 1 }

func (w *rewriter) typeIndex(r *reader) uint32 { return r.index("type", uint32(len(w.params))) }

// function reads a function's index and appends its new one.
func (w *rewriter) function(out []byte, r *reader) []byte {
	i := r.index("function", uint32(len(w.Imports)+len(w.functions)))
	if i >= w.tick() {
		i++
	}
	return appendU32(out, i)
}

func (w *rewriter) typeSection(r *reader) []byte {
	n := r.count("types", maxTypes)
	mark := r.rest
	for range n {
		if r.byte() != typeFunction {
			r.unsupported("garbage-collected types")
		}
		params := r.count("parameters", maxParams)
		for range params {
			r.valueType()
		}
		for range r.count("results", maxResults) {
			r.valueType()
		}
		w.params = append(w.params, params)
	}
	return append(append(appendU32(nil, n+1), r.since(mark)...), typeFunction, 1, typeI32, 1, typeI32)
}

func (w *rewriter) importSection(r *reader) []byte {
	n := r.count("imports", maxImports)
	mark := r.rest
	for range n {
		imported := Import{r.name(), r.name()}
		if r.byte() != kindFunction {
			r.fail(fmt.Errorf("it imports %q, which is not a function; a policy must bring its own memory, table and globals", imported))
		}
		w.typeIndex(r)
		w.Imports = append(w.Imports, imported)
	}
	out := append(appendU32(nil, n+1), r.since(mark)...)
	out = appendSized(appendSized(out, []byte(TickModule)), []byte(TickName))
	return appendU32(append(out, kindFunction), uint32(len(w.params)))
}

func (w *rewriter) functionSection(r *reader) []byte {
	content := r.rest
	for range r.count("functions", maxFunctions) {
		w.functions = append(w.functions, w.typeIndex(r))
	}
	return content
}

func (w *rewriter) tableSection(r *reader) []byte {
	content := r.rest
	for range r.count("tables", 1) {
		r.valueType()
		r.limit("table entries", uint64(initialSize(r)), maxTableSize)
	}
	return content
}

func (w *rewriter) memorySection(r *reader) []byte {
	content := r.rest
	for range r.count("memories", 1) {
		w.Memory = int64(initialSize(r)) * pageSize
	}
	return content
}

// initialSize reads the limits of a table or a memory.
func initialSize(r *reader) uint32 {
	flags := r.byte()
	if flags > 1 {
		r.unsupported("shared or 64-bit memory")
	}
	initial := r.u32()
	if flags == 1 {
		r.u32()
	}
	return initial
}

func (w *rewriter) globalSection(r *reader) []byte {
	w.globals = r.count("globals", maxGlobals)
	out := appendU32(nil, w.globals+2)
	for range w.globals {
		mark := r.rest
		r.valueType()
		r.byte()
		out = w.constant(append(out, r.since(mark)...), r)
	}
	for range 2 {
		out = append(out, typeI32, 1, opI32Const, 0, opEnd)
	}
	return out
}

// constant copies a constant expression.
func (w *rewriter) constant(out []byte, r *reader) []byte {
	mark := r.rest
	switch op := r.byte(); op {
	case opRefFunc:
		out = w.function(append(out, op), r)
		mark = r.rest
	case opI32Const, opI64Const, opF32Const, opF64Const, opRefNull:
		skipConstant(op, r)
	default:
		r.unsupported("extended constant expressions")
	}
	if r.byte() != opEnd {
		r.unsupported("extended constant expressions")
	}
	return append(out, r.since(mark)...)
}

func (w *rewriter) exportSection(r *reader) []byte {
	n := r.count("exports", maxExports)
	out := appendU32(nil, n+1)
	for range n {
		name, kind := r.name(), r.byte()
		w.Exports = append(w.Exports, name)
		out = append(appendSized(out, []byte(name)), kind)
		switch kind {
		case kindFunction:
			out = w.function(out, r)
		case kindGlobal:
			out = appendU32(out, r.index("global", w.globals))
		default:
			out = appendU32(out, r.u32())
		}
	}
	return appendU32(append(appendSized(out, []byte(StackGlobal)), kindGlobal), w.stackGlobal())
}

func (w *rewriter) startSection(r *reader) []byte { return w.function(nil, r) }

func (w *rewriter) elementSection(r *reader) []byte {
	const notActive, namesTable, expressions = 1, 2, 4
	n := r.count("element segments", maxElements)
	out := appendU32(nil, n)
	var entries uint64
	for range n {
		flags := r.index("kind of element segment", 8)
		out = appendU32(out, flags)
		if flags&(notActive|namesTable) == namesTable {
			out = appendU32(out, r.u32())
		}
		if flags&notActive == 0 {
			out = w.constant(out, r)
		}
		if flags&(notActive|namesTable) != 0 {
			kind := r.byte()
			if kind != kindFunction && !isValueType(kind) {
				r.unsupported("typed references")
			}
			out = append(out, kind)
		}
		count := r.count("table entries", maxTableSize)
		entries += uint64(count)
		if r.limit("table entries", entries, maxTableSize); r.err != nil {
			break
		}
		out = appendU32(out, count)
		for range count {
			if flags&expressions != 0 {
				out = w.constant(out, r)
			} else {
				out = w.function(out, r)
			}
		}
	}
	return out
}

func (w *rewriter) dataCountSection(r *reader) []byte {
	n := r.u32()
	r.limit("data segments", uint64(n), maxDataSegments)
	return appendU32(nil, n)
}

func (w *rewriter) dataSection(r *reader) []byte {
	const passive, namesMemory = 1, 2
	content := r.rest
	for range r.count("data segments", maxDataSegments) {
		flags := r.index("kind of data segment", 3)
		if flags == namesMemory {
			r.u32()
		}
		if flags != passive {
			if r.byte() != opI32Const || r.leb(5) == nil || r.byte() != opEnd {
				r.unsupported("extended constant expressions")
			}
		}
		if r.take(r.u32()); r.err != nil {
			break
		}
	}
	return content
}
