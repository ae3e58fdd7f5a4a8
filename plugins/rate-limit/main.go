// Command rate-limit limits how fast connections to the pods of each namespace are opened.
package main

import (
	"cmp"
	"slices"
	"time"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/settings"
)

const defaultPerMinute = 600

// Settings holds the rate, and the namespaces that have none.
type Settings struct {
	PerMinute uint32   `json:"per-minute"`
	Exempt    []string `json:"exempt"`
}

func init() { settings.Register(newPolicy) }

func newPolicy(s Settings) (sdk.Policy, error) {
	return func(r *sdk.Request) sdk.Decision {
		if r.Pod.Name == "" || slices.Contains(s.Exempt, r.Pod.Namespace) {
			return sdk.Pass()
		}
		return sdk.Pass().AtMost(cmp.Or(s.PerMinute, defaultPerMinute), time.Minute, "namespace "+r.Pod.Namespace)
	}, nil
}

func main() {}
