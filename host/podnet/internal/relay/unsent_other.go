//go:build !linux

package relay

import "net"

func limitUnsent(net.Conn) {}
