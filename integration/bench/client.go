//go:build linux

package main

import (
	"fmt"
	"time"

	"github.com/postern-project/postern/integration/lab"
)

// runClient lets another load tool measure the same tunnels, in turn. It prints what that prints, and makes no table.
func runClient(t lab.T, o options) []table {
	f := newField(t, o, 0)
	time.Sleep(settleTime)
	for run := range o.runs {
		for turn := range contenders {
			who := (run + turn) % contenders
			route := f.routes[who]
			fmt.Printf("%s: %s", names[who], f.center.Run(t, "env", "SOCKET="+route.Socket, "TARGET="+route.Target, "sh", "-c", o.client).OK(t))
			lab.Eventually(t, names[who]+" to settle", route.Try)
		}
	}
	return nil
}
