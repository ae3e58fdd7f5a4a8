// Command pod is the built-in policy that tunnels to nodes and to known pods.
package main

import (
	"github.com/postern-project/postern/modules/internal/route"
	"github.com/postern-project/postern/sdk"
)

func init() {
	route.Register(route.Pods(func(*sdk.Request) sdk.Decision {
		return sdk.Unavailable("no known pod has this address")
	}))
}

func main() {}
