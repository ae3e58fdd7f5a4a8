package roster

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/datastore"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/startup"
)

func newRollout(lc fx.Lifecycle, r *Roster, store *datastore.Store, log *slog.Logger) *rollout.Servers {
	servers := rollout.New(r.self.ID, r.client, cluster{r, store}, log)
	startup.Add(lc, startup.Step{Name: "rollout reports", Needs: startup.DatastoreUp}).Append(background.Hook(servers.Run))
	return servers
}

type cluster struct {
	roster *Roster
	store  *datastore.Store
}

// Members lists etcd's members. With an external etcd, nothing records a server that is down.
func (c cluster) Members(ctx context.Context) (all []rollout.Member, _ error) {
	members, err := c.store.Members(ctx)
	if err != nil && !errors.Is(err, datastore.ErrExternal) {
		return nil, err
	}
	for _, m := range members {
		all = append(all, rollout.Member{Name: cmp.Or(m.Name, m.ID), Up: m.Version != ""})
	}
	for _, server := range c.roster.Live() {
		if !c.store.Embedded() {
			all = append(all, rollout.Member{Name: server.ID, Up: true})
		}
	}
	return all, nil
}
