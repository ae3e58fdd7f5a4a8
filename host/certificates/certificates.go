// Package certificates lets operators see and renew the certificates in a data directory.
package certificates

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/pki"
)

// RotatePath is the admin route that renews every certificate, and answers with their names.
const RotatePath = "/v1/certificates/rotate"

// A Rotator renews some certificates now, and returns their names.
type Rotator func(context.Context) ([]string, error)

// Out adds a Rotator.
type Out struct {
	fx.Out
	Rotator Rotator `group:"rotators"`
}

// Module reports on the certificates, and serves RotatePath.
var Module = fx.Module("certificates", fx.Provide(check, rotateRoute), fx.Invoke(export))

// Keeper provides a server's *pki.Keeper, and has it renew while the server runs.
var Keeper = fx.Module("keeper", fx.Provide(
	func(lc fx.Lifecycle, cfg *config.Config, dir datadir.Dir, log *slog.Logger) *pki.Keeper {
		keeper := pki.NewKeeper(dir.TLS(), cfg.CertificateLifetime, log)
		startup.Add(lc, startup.Step{Name: "certificate renewal"}).Append(background.Hook(keeper.Run))
		return keeper
	},
	func(keeper *pki.Keeper) Out {
		return Out{Rotator: func(context.Context) ([]string, error) { return keeper.Rotate() }}
	},
))

// List describes the certificates of both roles.
func List(dir datadir.Dir) ([]pki.Info, error) {
	return pki.Inventory(time.Now(), dir.TLS(), filepath.Join(dir.TLS(), "etcd"), dir.Agent())
}

type rotators struct {
	fx.In
	All []Rotator `group:"rotators"`
}

func rotateRoute(r rotators) admin.Out {
	return admin.Out{Route: admin.JSON(RotatePath, func(ctx context.Context, _ struct{}) (all []string, err error) {
		for _, rotate := range r.All {
			names, err := rotate(ctx)
			if err != nil {
				return nil, err
			}
			all = append(all, names...)
		}
		slices.Sort(all)
		return all, nil
	})}
}

func earliest(infos []pki.Info) pki.Info {
	return slices.MinFunc(infos, func(a, b pki.Info) int { return a.Expires.Compare(b.Expires) })
}

func check(dir datadir.Dir) health.Out {
	return health.Out{Check: health.Check{Name: "certificates", Report: func(context.Context) (items []health.Item) {
		infos, err := List(dir)
		if err != nil {
			return []health.Item{{Name: "expiry", Detail: err.Error()}}
		}
		for _, info := range infos {
			if info.Problem != "" {
				items = append(items, health.Item{Name: filepath.Base(info.File), Detail: info.Problem + "; see postern certificate check"})
			}
		}
		if len(items) == 0 && len(infos) > 0 {
			first := earliest(infos)
			detail := fmt.Sprintf("the first of %d expires %s (%s)", len(infos), first.Expires.Format(time.RFC3339), filepath.Base(first.File))
			items = append(items, health.Item{Name: "expiry", Detail: detail, Healthy: true})
		}
		return items
	}}}
}

func export(registerer prometheus.Registerer, dir datadir.Dir) error {
	return registerer.Register(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "postern_certificate_expiry_timestamp_seconds",
		Help: "When the first of this process's certificates expires; 0 if one cannot be read.",
	}, func() float64 {
		infos, err := List(dir)
		if err != nil || len(infos) == 0 {
			return 0
		}
		return float64(max(0, earliest(infos).Expires.Unix()))
	}))
}
