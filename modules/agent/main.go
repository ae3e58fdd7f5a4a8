// Command agent is the built-in policy that tunnels to kubelets only.
package main

import (
	"github.com/postern-project/postern/modules/internal/route"
	"github.com/postern-project/postern/sdk"
)

func init() {
	route.Register(func(r *sdk.Request) sdk.Decision {
		switch r.Kind {
		case sdk.KindService:
			return sdk.Pass()
		case sdk.KindKubelet:
			return route.Kubelet(r)
		default:
			return sdk.Direct("agent mode tunnels only to kubelets")
		}
	})
}

func main() {}
