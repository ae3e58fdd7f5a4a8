package startup

// A Condition says that some parts are running. It holds once every step that
// gives it has started, and until the first of them stops. Combine several with |.
// In a role where no step gives it, it holds from the beginning.
type Condition uint32

const (
	// Base means that the admin socket and the metrics port answer, SIGHUP is
	// handled, and child programs will be ended. Every other step needs it without saying so.
	Base Condition = 1 << iota
	// DatastoreUp means that etcd has a quorum and holds the CA keys.
	DatastoreUp
	// HandlersReady means that the supervisor's routes have what they need to answer.
	HandlersReady
	// SupervisorListening means that nodes can join and open tunnels.
	SupervisorListening
	// RouterReady means that a connection can be decided, recorded and closed.
	RouterReady
	// EgressListening means that the API server can ask for connections.
	EgressListening
	// APIServerConfigured means that the files which the API server reads at its start are written.
	APIServerConfigured
	// APIServerLaunched means that its process runs. It may need a webhook, and so the informers, to become ready.
	APIServerLaunched
	// InformersRunning means that the controllers' informers try to list.
	InformersRunning
	// APIServerReady means that its /readyz has passed.
	APIServerReady
	// ControllersSynced means that every handler has seen the first list.
	ControllersSynced
	// NodeJoined means that this node has credentials and a local address for the API.
	NodeJoined
	// TunnelsHeld means that this node keeps its tunnels open.
	TunnelsHeld
	// AllStarted is given by every step that needs neither it nor Reporting.
	AllStarted
	// Reporting means that commands and probes get real answers, not "starting".
	Reporting
)
