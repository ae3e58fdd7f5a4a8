package meter

// shape is what the cost of compiling one function depends on.
type shape struct {
	size      uint64 // bytes, with the meter's code
	branches  uint64
	calls     uint64
	variables uint64
	globals   uint64
}

// cost is a rough lower bound, good for refusing the obvious at once. The
// compiler tracks each variable across each branch, and each global across each call.
func (s shape) cost() uint64 {
	return s.size + s.branches*s.variables*(1+s.variables/32) + s.calls*s.globals + s.size*s.branches/1024
}
