package policy

import "strings"

// Builtin reports whether the verdict is that of the built-in module for the mode.
func (v Verdict) Builtin() bool { return strings.HasPrefix(v.Module, builtinPrefix) }
