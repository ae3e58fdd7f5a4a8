// Package health gathers what each part of a process says about itself, for
// postern status, /readyz and systemd.
package health

import (
	"context"

	"go.uber.org/fx"
)

// Item is the state of one thing: a child process, an etcd member, an agent.
type Item struct {
	Name    string `json:"name"`
	Detail  string `json:"detail"` // when unhealthy, the cause and the cure
	Healthy bool   `json:"healthy"`
	// Gates makes the process unready while the item is unhealthy.
	Gates bool `json:"gates"`
}

// Check reports on one part. Report is called only between the end of start-up
// and the beginning of shutdown, never twice at once, and has three seconds.
type Check struct {
	Name   string
	Report func(context.Context) []Item
}

// Out adds a Check to the process's report.
type Out struct {
	fx.Out
	Check Check `group:"health"`
}
