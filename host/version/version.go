// Package version says which release this is.
package version

import "runtime/debug"

// Version is set by the linker in a release build.
var Version string

// String returns the release, else the module version that `go install` recorded, else "dev".
func String() string {
	if Version != "" {
		return Version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "dev"
}
