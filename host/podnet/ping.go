package podnet

import (
	"net/netip"
	"time"
)

// PingPath is the admin socket's route for Host.Ping.
const PingPath = "/v1/ping"

// PingRequest names the node to ping.
type PingRequest struct {
	Node string `json:"node"`
}

// A PathKind says whether packets pass through a server.
type PathKind string

// The kinds of path.
const (
	Direct  PathKind = "direct"
	Relayed PathKind = "relayed"
)

// A Pong is a node's answer over the pod network.
type Pong struct {
	Node    string   `json:"node"`
	Backend Backend  `json:"backend"`
	Path    PathKind `json:"path"`
	// Address is where a direct path leads, and Server who relays.
	Address   netip.Addr    `json:"address,omitzero"`
	Server    string        `json:"server,omitempty"`
	RoundTrip time.Duration `json:"roundTripNanoseconds"`
}
