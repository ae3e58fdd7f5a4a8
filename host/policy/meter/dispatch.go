package meter

import "slices"

// dispatch is the loop through which Go's compiler leads every jump in a function:
//
//	loop  block … block  local.get N  br_table …  end CODE  end CODE …  end
//
// A jump sets local N to a constant and branches to the loop. That would pay the
// meter and take an indirect jump at each if statement. So jumps that lead forward
// branch straight to their block, and a few comparisons before the br_table serve the
// function's entry and the jumps that lead back. Neither changes what any module computes.
type dispatch struct {
	local   uint32
	targets []uint32 // of the br_table, the default last
	common  []uint32 // values of the local that get a comparison
	// Depths count the blocks around an instruction.
	loop  int64 // the depth just inside the loop
	table int64 // the depth of the br_table
	open  int64 // the depth of the innermost of the loop's blocks that has not ended; below loop once that has
}

// maxComparisons is where a row of comparisons stops being quicker than the br_table.
const maxComparisons = 4

// readDispatch returns nil unless r, which is just inside a loop at that depth, has the shape above.
func readDispatch(r reader, depth int64) *dispatch {
	d := dispatch{loop: depth, table: depth}
	for r.skip(opBlock, typeEmpty) {
		d.table++
	}
	if !r.skip(opLocalGet) {
		return nil
	}
	if d.local = r.u32(); !r.skip(opBrTable) {
		return nil
	}
	for range r.count("branch targets", maxTableSize) + 1 {
		d.targets = append(d.targets, r.u32())
	}
	if d.open = d.table; r.err != nil {
		return nil
	}
	d.expect(0)
	return &d
}

// shortcut reads ahead from an i32.const's operand. If that starts a jump forward,
// it returns the label for the jump's br.
func (d *dispatch) shortcut(r reader, depth int64) (label uint32, ok bool) {
	if d == nil || d.open < d.loop {
		return 0, false
	}
	operand := r
	digits := r.leb(5)
	if !r.skip(opLocalSet) || r.u32() != d.local || !r.skip(opBr) || depth-int64(r.u32()) != d.loop || r.err != nil {
		return 0, false
	}
	const signBit = 0x40
	index := operand.u32()
	if digits[len(digits)-1]&signBit != 0 || operand.err != nil {
		return 0, false
	}
	target := d.table - int64(d.label(index))
	if target > d.open {
		d.expect(index)
	}
	return uint32(depth - target), d.loop < target && target <= d.open
}

// label returns where the br_table leads for a value of the local.
func (d *dispatch) label(value uint32) uint32 { return d.targets[min(value, uint32(len(d.targets)-1))] }

func (d *dispatch) expect(value uint32) {
	ownBlock := d.table-int64(d.label(value)) > d.loop
	if ownBlock && value < 1<<31 && len(d.common) < maxComparisons && !slices.Contains(d.common, value) {
		d.common = append(d.common, value)
	}
}

// comparisons returns the code that goes before the local.get of the br_table.
func (d *dispatch) comparisons() (code []byte) {
	for _, value := range d.common {
		code = appendConst(appendU32(append(code, opLocalGet), d.local), value)
		code = appendU32(append(code, opI32Eq, opBrIf), d.label(value))
	}
	return code
}
