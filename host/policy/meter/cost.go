package meter

// shape is what the cost of compiling one function depends on.
type shape struct {
	size      uint64 // bytes, with the meter's code
	branches  uint64
	calls     uint64
	variables uint64
	globals   uint64
}

func (s shape) cost() uint64 {
	return s.size + s.branches*s.variables + s.calls*s.globals + s.size*s.branches/1024
}
