package config

// Role is what a process runs as. It decides which keys apply.
type Role string

const (
	// RoleServer takes every key, since a server may be a node too.
	RoleServer Role = "server"
	// RoleAgent takes the keys of a node.
	RoleAgent Role = "agent"
	// RoleClient is a command that acts on a server or an agent from outside. It
	// takes either role's file, reads no token file and checks no key against another.
	RoleClient Role = "client"
)

// Mode is an egress-selector-mode: the name of a built-in policy.
type Mode string

// The modes, from the one that tunnels least to the one that tunnels most.
const (
	ModeDisabled Mode = "disabled"
	ModeAgent    Mode = "agent"
	ModePod      Mode = "pod"
	ModeCluster  Mode = "cluster"
)

// TakesPodTraffic reports whether agents carry connections to pods in this mode.
func (m Mode) TakesPodTraffic() bool { return m == ModePod || m == ModeCluster }

// InCluster is the kubeconfig value that selects the pod's own credentials.
const InCluster = "in-cluster"
