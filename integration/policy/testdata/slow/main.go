// Command slow passes everything, but takes 90 ms to do so for ports from 20000 up.
package main

import (
	"time"

	"github.com/postern-project/postern/sdk"
)

func init() {
	sdk.Register(func(r *sdk.Request) sdk.Decision {
		for start := time.Now(); r.Port >= 20000 && time.Since(start) < 90*time.Millisecond; {
		}
		return sdk.Pass()
	})
}

func main() {}
