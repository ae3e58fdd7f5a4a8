package wasmtest

import "strings"

// Oversized returns modules of a few dozen bytes that declare gigabytes.
func Oversized() map[string][]byte {
	const huge = 1<<31 - 1
	section := func(id byte, content string) []byte { return Module{Sections: map[byte]string{id: content}}.Binary() }
	return map[string][]byte{
		"types":      section(TypeSection, Number(huge)),
		"parameters": section(TypeSection, Vector("\x60"+Number(huge))),
		"imports":    section(ImportSection, Number(huge)),
		"name":       section(ImportSection, Vector(Number(huge))),
		"functions":  section(FunctionSection, Number(huge)),
		"tables":     section(TableSection, Number(huge)),
		"table":      section(TableSection, Vector("\x70\x00"+Number(1<<26))),
		"globals":    section(GlobalSection, Number(huge)),
		"exports":    section(ExportSection, Number(huge)),
		"segments":   section(ElementSection, Number(huge)),
		"elements":   section(ElementSection, Vector("\x01\x00"+Number(huge))),
		"bodies":     section(CodeSection, Number(huge)),
		"data":       section(DataSection, Number(huge)),
		"locals":     Module{Locals: huge}.Binary(),
		"targets":    Module{Decide: Const(0) + "\x0e" + Number(huge)}.Binary(),
	}
}

// SlowToCompile returns a module of 7 KB that declares nothing unusual, and
// keeps the compiler busy far longer than a Go module does.
func SlowToCompile() []byte {
	const loops, locals = 700, 200
	var touch strings.Builder
	for i := range uint32(locals) {
		touch.WriteString("\x20" + Number(i) + "\x28\x02\x00\x21" + Number(i))
	}
	code := strings.Repeat(Loop, loops) + touch.String() + strings.Repeat(Argument+BranchIf+End, loops)
	return Module{Decide: code + Pass, Locals: locals}.Binary()
}

// LargeToCompile returns a module of 1 MB on which the compiler spends gigabytes.
func LargeToCompile() []byte {
	return Module{Decide: Argument + strings.Repeat("\xb3\xa9", 500_000) + Call(0) + Pass}.Binary()
}
