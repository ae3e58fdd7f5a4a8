//go:build !wasip1

package sdk

import "embed"

// Source is the SDK's own source, which `postern policy new` copies into a
// project so that it builds without a network. Policies do not need it.
//
//go:embed *.go */*.go
var Source embed.FS
