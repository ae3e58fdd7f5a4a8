// Package tunnel carries TCP streams from a server to its nodes, over
// connections that the nodes dial outward.
//
// An agent holds one session to each server: a remotedialer session on a
// websocket on TLS. Every stream starts as one remotedialer connection, its
// carrier, inside which a few frames add what remotedialer lacks: the result of
// the dial, flow control and half-close. A stream that turns out to be bulk
// moves to a lane: a TLS connection of its own, which the agent dials.
//
// Between two ends that both can, package resume lies directly on the TLS of a
// session and of each lane. What is above it then outlives the connection.
//
// The package knows nothing of Kubernetes or of policies.
package tunnel
