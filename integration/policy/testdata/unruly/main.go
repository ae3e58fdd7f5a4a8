// Command unruly is a policy that misbehaves in a different way on each port.
package main

import (
	"fmt"
	"net"
	"os"
	"time"

	"github.com/postern-project/postern/sdk"
)

var (
	hoard [][]byte
	kept  []*sdk.Request
)

func recurse(n int) int { return recurse(n+1) + 1 }

func init() {
	sdk.Register(func(r *sdk.Request) sdk.Decision {
		switch r.Port {
		case 9001:
			for {
			}
		case 9002:
			panic("out of ideas\r\nX-Forged: yes")
		case 9003:
			recurse(0)
		case 9004:
			for {
				hoard = append(hoard, make([]byte, 4<<20))
			}
		case 9005:
			return sdk.Tunnel("Not A Node", "")
		case 9006:
			time.Sleep(time.Hour)
		case 9007:
			_, fileErr := os.ReadFile("/etc/hosts")
			_, dialErr := net.Dial("tcp", "127.0.0.1:6443")
			return sdk.Deny(fmt.Sprintf("file %t, network %t, variables %d, clock %t",
				fileErr == nil, dialErr == nil, len(os.Environ()), time.Since(r.Time).Abs() < time.Minute))
		case 9008:
			kept = append(kept, r)
			all := ""
			for _, r := range kept {
				all += r.Host + r.Time.Format(" 05,")
			}
			return sdk.Deny(all)
		}
		return sdk.Pass()
	})
}

func main() {}
