//go:build !linux

package egress

import (
	"net"
	"time"
)

// awaitRead has nothing to do where no server runs.
func awaitRead(net.Conn, time.Duration) {}
