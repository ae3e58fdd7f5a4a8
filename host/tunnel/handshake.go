package tunnel

import (
	"encoding/base64"
	"encoding/json"
	"net/netip"
	"time"
)

const (
	sessionPath = "/v1-postern/connect"
	lanePath    = "/v1-postern/lane"

	// sessionProtocol is the websocket subprotocol. It changes only if an older peer could not follow.
	sessionProtocol = "postern.v1"
	laneProtocol    = "postern-lane.v1"

	helloHeader   = "Postern-Hello"
	welcomeHeader = "Postern-Welcome"
	ticketHeader  = "Postern-Ticket"
	// attemptHeader numbers the connections that resume a lane, as resumeRequest does for a session.
	attemptHeader = "Postern-Attempt"

	maxSettingsBytes = 1 << 20
)

// Settings is what a server tells its agents.
type Settings struct {
	Mode         string         `json:"mode"`
	ClusterCIDRs []netip.Prefix `json:"clusterCIDRs,omitempty"`
	// Servers lists every server that an agent should hold a session to.
	Servers []ServerInfo `json:"servers,omitempty"`
	// Credentials grows when agents should fetch new ones. AnnounceCredentials alone sets it.
	Credentials int `json:"credentials,omitempty"`
}

// ServerInfo names a server.
type ServerInfo struct {
	ID string `json:"id"`
	// Address is host:port, or empty if only the agent's seeds lead to the server.
	Address string `json:"address,omitempty"`
}

// hello opens a session. Unknown fields are ignored, here and in welcome.
type hello struct {
	Version string `json:"version"`
	// Instance is new with each agent process: it tells a reconnection from a second agent.
	Instance string `json:"instance"`
	// Have lists the servers that the agent is connected to. One that finds itself here declines.
	Have []string `json:"have,omitempty"`
	// Resumable offers a session that can outlive its connection. A server that does not know the field ignores it.
	Resumable *resumeOffer `json:"resumable,omitempty"`
}

type resumeOffer struct {
	// Timeout is the agent's own limit, if it has one. The shorter of the two ends' applies.
	Timeout *time.Duration `json:"timeoutNanoseconds,omitempty"`
	// Sessions are those without a connection, by server ID: a balancer may choose any server.
	Sessions map[string]resumeRequest `json:"sessions,omitempty"`
}

type resumeRequest struct {
	Secret string `json:"secret"`
	// Attempt must be higher each time, so that a request works once.
	Attempt uint64 `json:"attempt"`
}

// resumeTerms accepts a resumeOffer. All that follows the handshake is then in package resume's frames.
type resumeTerms struct {
	// Secret is the one from the request if that session goes on, else that of a new session.
	Secret  string        `json:"secret"`
	Timeout time.Duration `json:"timeoutNanoseconds"`
}

// welcome answers hello, and is sent again whenever the settings change.
type welcome struct {
	Server     string   `json:"server"`
	Generation uint64   `json:"generation"` // 0 until the server has settings
	Settings   Settings `json:"settings"`
	// Resumable is set only in a handshake.
	Resumable *resumeTerms `json:"resumable,omitempty"`
}

func encodeHeader[T hello | welcome](value T) string {
	text, _ := json.Marshal(value) // neither type can fail
	return base64.RawURLEncoding.EncodeToString(text)
}

func decodeHeader[T hello | welcome](header string) (value T, err error) {
	text, err := base64.RawURLEncoding.DecodeString(header)
	if err == nil {
		err = json.Unmarshal(text, &value)
	}
	return value, err
}
