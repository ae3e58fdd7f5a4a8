package app

import (
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/attach"
	"github.com/postern-project/postern/host/attach/accounts"
	"github.com/postern-project/postern/host/attach/admission"
	"github.com/postern-project/postern/host/attach/leases"
	"github.com/postern-project/postern/host/attach/link"
	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/attach/transport"
	"github.com/postern-project/postern/host/attendance"
	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/supervisor"
	"github.com/postern-project/postern/host/tunnel"
)

// AttachedServer serves a cluster that something else runs. Its start waits for
// nothing: that cluster's API server may be down, and may need this server to come up.
func AttachedServer() fx.Option {
	return fx.Options(
		common,
		certificates.Keeper,
		attach.Module,
		roots.Module,
		accounts.Module,
		admission.Module,

		policy.Module,
		routes.Module,
		tunnel.Module,
		supervisor.Module,
		fx.Supply(egress.Self{}),
		egress.Module,
		transport.Module,
		attendance.Module,

		controllers.Module,
		leases.Module,
		health.Ready,
		fx.Invoke(announceServer),
	)
}

// AttachedAgent holds a node's tunnels to attached servers.
func AttachedAgent() fx.Option {
	return fx.Options(
		common,
		attach.Module,
		link.Module,
		health.Ready,
		announceOnce("Postern agent is ready", (*link.Link).Up),
	)
}
