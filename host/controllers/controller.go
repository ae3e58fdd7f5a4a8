// Package controllers holds the start-up order of everything that watches the
// API server: register every controller, seal, start the informers, wait until
// each handler has seen the first list.
//
// The order holds by construction. A controller never holds an informer, only
// a Registry, which cannot start one; the Runner alone does, after the seal.
package controllers

import (
	"context"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/internal/startup"
)

// A Controller reacts to objects in the cluster.
type Controller interface {
	// Name identifies the controller in logs and errors.
	Name() string
	// Register is called once, before any informer runs and perhaps before the
	// API server does. It declares handlers and work, and makes no API calls.
	// The Registry refuses every registration after Register has returned.
	Register(*Registry) error
}

// An Elector picks one server of the cluster at a time.
type Elector interface {
	// Lead calls work each time this server becomes the leader, with a context
	// that ends with the leadership. It returns once ctx is done and work has
	// returned.
	Lead(ctx context.Context, work func(context.Context))
}

// Out is what a constructor returns to hand its controller to the Runner.
type Out struct {
	fx.Out

	Controller Controller `group:"controllers"`
}

// Module provides the *Runner and ties it to the application's lifecycle.
var Module = fx.Module("controllers",
	fx.Provide(NewRunner),
	fx.Invoke(func(lc fx.Lifecycle, r *Runner) {
		startup.Add(lc, startup.Step{Name: "informers", Needs: startup.APIServerLaunched | startup.EgressListening, Gives: startup.InformersRunning}).
			Append(fx.StartStopHook(r.Start, r.Stop))
	}),
)
