// Package stack sizes the stack of a goroutine that serves one connection.
package stack

// Grow gives a goroutine 16 KiB of stack. At its start that is one quick
// move; left to itself, the runtime would move every frame at each doubling.
//
//go:noinline
func Grow() {
	var frame [10 << 10]byte
	keep(frame[:])
}

//go:noinline
func keep([]byte) {}
