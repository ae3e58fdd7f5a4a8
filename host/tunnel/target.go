package tunnel

import (
	"errors"
	"fmt"

	"github.com/postern-project/postern/host/plaintext"
)

// Target is what a server asks an agent to dial.
type Target struct {
	Address string // host:port
	Kubelet bool   // the server takes Address for the node's kubelet
	// Mode is that of the server that asks. The agent's end sets it, since servers differ during a change.
	Mode string
}

// These stand in remotedialer's network field, and say what a carrier is for.
const (
	networkTCP      = "tcp"
	networkKubelet  = "kubelet"
	networkSettings = "settings"

	// maxAddress is what remotedialer passes uncut beside the longest network of a Target.
	maxAddress = 266 - len(networkKubelet+"/")
	maxDetail  = 400
)

func (t Target) network() string {
	if t.Kubelet {
		return networkKubelet
	}
	return networkTCP
}

// The causes of a failed Dial, for errors.Is.
var (
	ErrNoAgent    = errors.New("no agent is connected")
	ErrRefused    = errors.New("refused")
	ErrDialFailed = errors.New("dial failed")
	ErrTimeout    = errors.New("timed out")
	ErrLimit      = errors.New("limit reached")
)

// DialError is a failed Dial. Its text is one printable line that names the node and the address.
type DialError struct {
	Cause   error // one of the five above
	Node    string
	Address string
	Detail  string // the agent's own words, or ours; may be empty
}

func (e *DialError) Unwrap() error { return e.Cause }

func (e *DialError) Error() string {
	var text string
	switch {
	case errors.Is(e.Cause, ErrNoAgent):
		text = fmt.Sprintf("no agent is connected for node %s to reach %s", e.Node, e.Address)
	case errors.Is(e.Cause, ErrRefused):
		text = fmt.Sprintf("agent %s refused %s", e.Node, e.Address)
	case errors.Is(e.Cause, ErrTimeout):
		text = fmt.Sprintf("agent %s timed out dialing %s", e.Node, e.Address)
	default:
		text = fmt.Sprintf("agent %s could not dial %s", e.Node, e.Address)
	}
	if e.Detail != "" {
		text += ": " + e.Detail
	}
	return plaintext.Line(text, 1000)
}
