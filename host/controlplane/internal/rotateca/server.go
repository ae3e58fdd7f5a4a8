// Package rotateca replaces a running cluster's CAs and its service-account key.
//
// The command takes the identity through pki's three steps. At each, every server first takes the new files;
// then one server at a time restarts the programs that do not reread them; then the nodes follow.
package rotateca

import (
	"context"
	"log/slog"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/rotation"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/pki"
)

const (
	filesTopic   rollout.Topic = "rotating the CAs"
	restartTopic rollout.Topic = "restarting its programs with new CAs"
)

// Programs are a server's etcd member and Kubernetes programs.
type Programs interface {
	// WriteCAFiles writes what derives from the authorities in force.
	WriteCAFiles() error
	// Restart returns once they run with those files, and the API server is ready.
	Restart(context.Context) error
}

// Params are a Server's dependencies.
type Params struct {
	fx.In

	Self        nodeinfo.Description
	Identity    *bootstrap.Live
	Authorities *pki.Authorities
	Keeper      *pki.Keeper
	Programs    Programs
	Servers     *rollout.Servers
	Nodes       rotation.Nodes
	Etcd        *clientv3.Client
	API         kubernetes.Interface
	Log         *slog.Logger
}

// Server is one server's part in rotations.
type Server struct {
	p      Params
	record rotation.Record
	// restarted is the step that the programs were started with.
	restarted pki.Step
}

// New returns a Server that follows rotations from start to stop.
func New(lc fx.Lifecycle, p Params) *Server {
	s := &Server{p: p, record: rotation.New(p.Etcd, p.Log), restarted: p.Authorities.Step()}
	p.Identity.Follow(filesTopic, s)
	p.Servers.Report(restartTopic, 0, nil)
	changed := make(chan struct{}, 1)
	s.record.Copy().OnChange(func(string) { background.Wake(changed) })
	lc = startup.Add(lc, startup.Step{Name: "CA rotation", Needs: startup.APIServerReady})
	s.record.Copy().Attach(lc)
	lc.Append(background.Hook(func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-changed:
				policy := retry.Policy{Pause: time.Second, MaxPause: time.Minute, Log: s.p.Log, Warning: "Cannot restart with the new CAs; trying again"}
				_ = retry.Do(ctx, policy, func() error { return s.takeTurn(ctx) })
			}
		}
	}))
	return s
}

// Apply implements bootstrap.Part.
func (s *Server) Apply(_ context.Context, id *bootstrap.Identity) error {
	if id.Bundle.Step() == 0 {
		return nil
	}
	if id.Bundle.Step() != s.p.Authorities.Step() {
		s.p.Log.Info("Taking the next step of a CA rotation", "stage", stageOf(id.Bundle.Step()))
	}
	if err := s.p.Authorities.Follow(id.Bundle); err != nil {
		return err
	}
	if err := s.p.Keeper.RenewDue(); err != nil {
		return err
	}
	return s.p.Programs.WriteCAFiles()
}

// takeTurn restarts the programs if the record names this server, and reports either way.
func (s *Server) takeTurn(ctx context.Context) error {
	state := s.record.Cached()
	if step := s.p.Authorities.Step(); state.Value.Server == s.p.Self.Name && step != s.restarted {
		s.p.Log.Info("Restarting this server's programs with new CAs", "stage", stageOf(step))
		if err := s.p.Programs.Restart(ctx); err != nil {
			s.p.Servers.Report(restartTopic, 0, err)
			return err
		}
		s.restarted = step
	}
	s.p.Servers.Report(restartTopic, state.Revision, nil)
	return nil
}
