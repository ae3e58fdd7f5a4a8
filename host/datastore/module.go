package datastore

import (
	"context"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/scrub"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/supervisor"
)

// The admin routes of the member commands.
const (
	MembersPath = "/v1/members"
	RemovePath  = "/v1/members/remove"
)

// RemoveRequest is the body of a call to RemovePath.
type RemoveRequest struct {
	Member string `json:"member"` // a name or an ID
}

// Module provides the *Store, its *clientv3.Client, the controllers.Elector
// and the bootstrap.Vault. A step that uses them needs startup.DatastoreUp.
var Module = fx.Module("datastore", fx.Provide(
	NewVault,
	provide,
	(*Store).Client,
	func(s *Store) scrub.Member { return s },
	func(s *Store) controllers.Elector { return s },
	func(s *Store) controllers.Out { return controllers.Out{Controller: newMemberRemover(s)} },
	func(s *Store) health.Out { return health.Out{Check: health.Check{Name: "etcd", Report: s.Report}} },
	func(s *Store, gate *join.Gate) supervisor.Out {
		return supervisor.Out{Route: supervisor.Route{Pattern: "GET " + bootstrap.OfferPath, Handler: gate.Servers(http.HandlerFunc(s.ServeOffer))}}
	},
	func(s *Store) admin.Outs {
		return admin.Outs{Routes: []admin.Route{
			admin.JSON(MembersPath, func(ctx context.Context, _ struct{}) ([]Member, error) { return s.Members(ctx) }),
			admin.JSON(RemovePath, func(ctx context.Context, in RemoveRequest) (Member, error) { return s.Remove(ctx, in.Member) }),
		}}
	},
))

func provide(lc fx.Lifecycle, app fx.Shutdowner, metrics prometheus.Registerer, p Params) (*Store, error) {
	s, err := New(p)
	if err != nil {
		return nil, err
	}
	lc = startup.Add(lc, startup.Step{Name: "datastore", Gives: startup.DatastoreUp})
	lc.Append(fx.StartStopHook(s.Start, s.Stop))
	lc.Append(background.Hook(func(ctx context.Context) {
		if err := s.Wait(ctx); err != nil {
			s.log.Error("Stopping the server", "cause", err)
			_ = app.Shutdown(fx.ExitCode(1)) // it fails only if a stop is under way
		}
	}))
	return s, metrics.Register(s)
}
