// Package modules embeds the four built-in policies. Their sources are the
// folders beside this file; `make modules` compiles them into compiled/.
package modules

import (
	"bytes"
	"compress/gzip"
	"embed"
	"io"

	"github.com/postern-project/postern/sdk"
)

//go:embed compiled/*.wasm.gz
var compiled embed.FS

// Binary returns the WASM module of a mode.
func Binary(mode sdk.Mode) ([]byte, error) {
	packed, err := compiled.ReadFile("compiled/" + string(mode) + ".wasm.gz")
	if err != nil {
		return nil, err
	}
	r, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}
