package meter

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// reader decodes the WASM binary format. After the first error every read
// returns zero and the input is empty, so callers check once, at the end.
type reader struct {
	rest []byte
	err  error
}

func (r *reader) fail(err error) {
	if r.err == nil {
		r.err = err
	}
	r.rest = nil
}

func (r *reader) malformed(format string, args ...any) {
	r.fail(fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...)))
}

func (r *reader) unsupported(feature string) {
	r.fail(fmt.Errorf("it uses %s, which policies cannot use; build it for WebAssembly 2.0 without that", feature))
}

// limit fails if the module has more of something than it may.
func (r *reader) limit(what string, n, most uint64) {
	if n > most {
		r.fail(fmt.Errorf("%w: it declares %d %s, and the limit is %d", ErrTooCostly, n, what, most))
	}
}

func (r *reader) take(n uint32) []byte {
	if uint64(n) > uint64(len(r.rest)) {
		r.malformed("it ends early")
		return nil
	}
	taken := r.rest[:n]
	r.rest = r.rest[n:]
	return taken
}

func (r *reader) byte() byte {
	if b := r.take(1); b != nil {
		return b[0]
	}
	return 0
}

// skip steps over these bytes if they come next.
func (r *reader) skip(next ...byte) (found bool) {
	r.rest, found = bytes.CutPrefix(r.rest, next)
	return found
}

// leb steps over a variable-length integer of at most size bytes.
func (r *reader) leb(size int) []byte {
	for i, b := range r.rest[:min(size, len(r.rest))] {
		if b < 0x80 {
			return r.take(uint32(i) + 1)
		}
	}
	r.malformed("a number does not end")
	return nil
}

func (r *reader) u32() uint32 {
	v, _ := binary.Uvarint(r.leb(binary.MaxVarintLen32))
	if v > 1<<32-1 {
		r.malformed("a number is too large")
		return 0
	}
	return uint32(v)
}

// index reads an index and checks it, since the indices past the module's own
// belong to the meter.
func (r *reader) index(what string, count uint32) uint32 {
	i := r.u32()
	if i >= count {
		r.malformed("%s %d does not exist", what, i)
		return 0
	}
	return i
}

// count reads the length of a vector. wazero allocates by it before reading on.
func (r *reader) count(what string, most uint64) uint32 {
	n := r.u32()
	if r.limit(what, uint64(n), most); uint64(n) > uint64(len(r.rest)) {
		r.malformed("it declares %d %s and ends before them", n, what)
		return 0
	}
	return n
}

func (r *reader) name() string { return string(r.take(r.count("bytes in a name", maxName))) }

func (r *reader) valueType() {
	switch t := r.byte(); {
	case t == typeV128:
		r.unsupported("SIMD")
	case !isValueType(t):
		r.malformed("0x%02x is no type of WebAssembly 2.0", t)
	}
}

func isValueType(t byte) bool {
	return t >= typeF64 && t <= typeI32 || t == typeFuncref || t == typeExternref
}

// since returns what has been read since r.rest was mark.
func (r *reader) since(mark []byte) []byte { return mark[:len(mark)-len(r.rest)] }

func appendU32(b []byte, v uint32) []byte { return binary.AppendUvarint(b, uint64(v)) }

func appendSized(b, content []byte) []byte {
	return append(appendU32(b, uint32(len(content))), content...)
}

// appendConst appends i32.const v, for v below 1<<31.
func appendConst(b []byte, v uint32) []byte {
	b = append(b, opI32Const)
	for v >= 0x40 {
		b = append(b, byte(v)|0x80)
		v >>= 7
	}
	return append(b, byte(v))
}
