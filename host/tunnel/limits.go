package tunnel

import "time"

// DefaultResumeTimeout is how long streams wait for a new connection, unless it is set.
const DefaultResumeTimeout = 2 * time.Minute

// limits are per session unless they say otherwise. Only tests use other values than the defaults.
type limits struct {
	streams          int
	pendingDials     int
	pendingPerTarget int // so that one black hole cannot use up pendingDials
	lanes            int
	lanesPerServer   int
	sessionsPerNode  int
	windowBudget     int // bytes by which all windows together may exceed initialWindow

	heartbeat     time.Duration // a session ends after silentBeats of these without a byte
	dialTimeout   time.Duration
	reconnectWait time.Duration // how long a lost agent is expected back
	dialWait      time.Duration // how long one dial waits for such an agent
	linger        time.Duration // how long an abandoned stream may make no progress
	laneRetry     time.Duration // the pause after a lane could not be opened
	resume        time.Duration // the server's limit on how long streams wait for a new connection
	serverDrain   time.Duration
	laneGrace     time.Duration // how much longer than its session a lane waits

	cannotResume bool // an agent speaks as those did that came before resumption
}

func defaultLimits() limits {
	return limits{
		streams:          4096,
		pendingDials:     2048,
		pendingPerTarget: 1024,
		lanes:            32,
		lanesPerServer:   1024,
		sessionsPerNode:  4,
		windowBudget:     16 << 20,

		heartbeat:     3 * time.Second,
		dialTimeout:   8 * time.Second,
		reconnectWait: 15 * time.Second,
		dialWait:      6 * time.Second,
		linger:        20 * time.Second,
		laneRetry:     30 * time.Second,
		resume:        DefaultResumeTimeout,
		serverDrain:   5 * time.Second,
		laneGrace:     laneTimeout,
	}
}

const (
	silentBeats = 3

	// initialWindow is what each end may send before any credit. It is part of the protocol.
	initialWindow = 64 << 10
	// maxWindow stays well under the 2 MiB at which remotedialer's own pausing starts, which can hang.
	maxWindow = 1 << 20

	// smallWrite is the most that may overtake bulk on a session.
	smallWrite = 4 << 10

	// A stream is bulk once it has carried bulkBytes within bulkPeriod.
	bulkBytes  = 256 << 10
	bulkPeriod = time.Second
)
