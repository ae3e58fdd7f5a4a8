// Command disabled is the built-in policy that tunnels nothing.
package main

import (
	"github.com/postern-project/postern/modules/internal/route"
	"github.com/postern-project/postern/sdk"
)

func init() {
	route.Register(func(*sdk.Request) sdk.Decision { return sdk.Direct("disabled mode tunnels nothing") })
}

func main() {}
