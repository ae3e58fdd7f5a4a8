//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/integration/lab"
)

// A flow is one of the node's connections or, with port 0, all that is not TCP.
type flow struct {
	port uint16
	// hello is the random part of the ClientHello, by which the flow is found again on loopback.
	hello      [32]byte
	supervisor bool
	// The counts are of whole IP packets in both directions, since the last reset.
	bytes, packets int
}

// A capture counts the IPv4 packets between a node and the other hosts.
type capture struct {
	node netip.Addr

	mu    sync.Mutex
	flows map[uint16]*flow
	// origins has the port from which a program sent each ClientHello to the agent.
	origins map[[32]byte]uint16
}

// startCapture must come before the agent starts, to see each handshake.
func startCapture(t lab.T, node *lab.Host) *capture {
	c := &capture{node: node.IP, flows: map[uint16]*flow{}, origins: map[[32]byte]uint16{}}
	var socket *os.File
	check(t, node.InNetwork(func() error {
		everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(everyProtocol))
		if err != nil {
			return err
		}
		socket = os.NewFile(uintptr(fd), "capture")
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 32<<20)
	}))
	t.Cleanup(func() { _ = socket.Close() })
	go func() {
		packet := make([]byte, 128<<10)
		for {
			n, err := socket.Read(packet)
			if errors.Is(err, os.ErrClosed) {
				return
			}
			c.count(packet[:n])
		}
	}()
	return c
}

func (c *capture) count(packet []byte) {
	if len(packet) < 20 || packet[0]>>4 != 4 {
		return
	}
	from, to := netip.AddrFrom4([4]byte(packet[12:16])), netip.AddrFrom4([4]byte(packet[16:20]))
	var source, destination uint16
	var payload []byte
	if tcp := packet[packet[0]&15*4:]; packet[9] == unix.IPPROTO_TCP {
		source, destination, payload = binary.BigEndian.Uint16(tcp), binary.BigEndian.Uint16(tcp[2:]), tcp[tcp[12]>>4*4:]
	}
	const handshake, clientHello, randomAt = 22, 1, 11
	isHello := len(payload) >= randomAt+32 && payload[0] == handshake && payload[5] == clientHello

	c.mu.Lock()
	defer c.mu.Unlock()
	port := source
	switch {
	case from.IsLoopback() && isHello:
		c.origins[[32]byte(payload[randomAt:])] = source
		return
	case from == c.node && c.isOther(to):
	case to == c.node && c.isOther(from):
		port = destination
	default:
		return
	}
	f := c.flows[port]
	if f == nil {
		f = &flow{port: port}
		c.flows[port] = f
	}
	if isHello {
		// The supervisor's name for itself in the ALPN list.
		f.hello, f.supervisor = [32]byte(payload[randomAt:]), bytes.Contains(payload, []byte("\x07postern\x08http/1.1"))
	}
	f.bytes, f.packets = f.bytes+len(packet), f.packets+1
}

// isOther leaves out pods' addresses, so a packet in the overlay counts once, with its outer headers.
func (c *capture) isOther(ip netip.Addr) bool {
	return ip != c.node && netip.PrefixFrom(c.node, 24).Contains(ip)
}

// take returns the flows, and resets their counts.
func (c *capture) take() (flows []flow) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, f := range c.flows {
		flows = append(flows, *f)
		f.bytes, f.packets = 0, 0
	}
	return flows
}

func (c *capture) origin(f flow) (port uint16, local bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	port, local = c.origins[f.hello]
	return port, local
}
