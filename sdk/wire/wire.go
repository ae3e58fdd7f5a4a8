// Package wire reads and writes the records that every message of the policy
// ABI is made of: a 16-bit tag, a 32-bit length, both little-endian, and that
// many bytes. Policy authors do not need it.
package wire

import "errors"

// HeaderSize is the number of bytes before a record's value.
const HeaderSize = 6

// ErrTruncated reports a record that runs past the end of its message.
var ErrTruncated = errors.New("a record runs past the end of the message")

// Tag says what a record holds.
type Tag uint16

// Optional reports whether a host may skip this record in a module's answer
// when it does not know it. Any other unknown record fails the call, since the
// host would otherwise do something that the module did not mean.
func (t Tag) Optional() bool { return t >= 0x8000 }

// The records of the configure call and of its answer.
const (
	TagSettings Tag = 1 // a JSON object
	TagRefusal  Tag = 1 // why the settings are refused
)

// Begin starts a record whose value the caller appends. End completes it,
// given the mark that Begin returned.
func Begin(b []byte, tag Tag) (out []byte, mark int) {
	b = append(b, byte(tag), byte(tag>>8), 0, 0, 0, 0)
	return b, len(b)
}

// End completes the record that Begin started.
func End(b []byte, mark int) []byte {
	n := len(b) - mark
	b[mark-4], b[mark-3], b[mark-2], b[mark-1] = byte(n), byte(n>>8), byte(n>>16), byte(n>>24)
	return b
}

// Append appends one record.
func Append(b []byte, tag Tag, value string) []byte {
	n := len(value)
	return append(append(b, byte(tag), byte(tag>>8), byte(n), byte(n>>8), byte(n>>16), byte(n>>24)), value...)
}

// AppendText appends one record, unless its value is empty.
func AppendText(b []byte, tag Tag, value string) []byte {
	if value == "" {
		return b
	}
	return Append(b, tag, value)
}

// AppendUint appends v as an integer of size bytes, unless it is zero.
func AppendUint(b []byte, tag Tag, v uint64, size int) []byte {
	if v == 0 {
		return b
	}
	b, mark := Begin(b, tag)
	for range size {
		b = append(b, byte(v))
		v >>= 8
	}
	return End(b, mark)
}

// AppendFlag appends the one-byte value 1 if v is set.
func AppendFlag(b []byte, tag Tag, v bool) []byte {
	if !v {
		return b
	}
	return append(b, byte(tag), byte(tag>>8), 1, 0, 0, 0, 1)
}

// Size returns the length of the first record of message, header included, or 0 if
// no whole record is there. It and [TagOf] are small enough to be inlined, since Go's WASM
// code pays dearly for each call.
func Size(message string) int {
	if len(message) >= HeaderSize {
		if n := HeaderSize + uint64(uint32(message[2])|uint32(message[3])<<8|uint32(message[4])<<16|uint32(message[5])<<24); n <= uint64(len(message)) {
			return int(n)
		}
	}
	return 0
}

// TagOf returns the tag of the first record of message, which must have one.
func TagOf(message string) Tag { return Tag(message[0]) | Tag(message[1])<<8 }

// Reader steps through the records of a message.
type Reader struct {
	Tag        Tag
	message    string
	start, end int // of the value
}

// NewReader returns a Reader that stands before the first record.
func NewReader(message string) Reader { return Reader{message: message} }

// Next moves to the next record and reports whether there is one.
func (r *Reader) Next() bool {
	rest := r.message[r.end:]
	n := Size(rest)
	if n == 0 {
		return false
	}
	r.Tag, r.start, r.end = TagOf(rest), r.end+HeaderSize, r.end+n
	return true
}

// Value returns the value of the current record.
func (r *Reader) Value() string { return r.message[r.start:r.end] }

// Err says, once Next has returned false, whether the message was broken.
func (r *Reader) Err() error {
	if r.end != len(r.message) {
		return ErrTruncated
	}
	return nil
}

// Uint reads a little-endian integer of up to eight bytes.
func Uint(value string) uint64 {
	var v uint64
	for i := len(value) - 1; i >= 0; i-- {
		v = v<<8 | uint64(value[i])
	}
	return v
}

// Flag reads a boolean.
func Flag(value string) bool { return value != "" && value[0] != 0 }
