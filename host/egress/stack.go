package egress

// growStack gives a goroutine 16 KiB of stack. At its start that is one quick
// move; left to itself, the runtime would move every frame at each doubling.
//
//go:noinline
func growStack() {
	var frame [10 << 10]byte
	keepFrame(frame[:])
}

//go:noinline
func keepFrame([]byte) {}
