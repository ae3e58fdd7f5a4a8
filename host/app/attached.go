package app

import (
	"slices"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/app/internal/assembly"
	"github.com/postern-project/postern/host/attach"
	"github.com/postern-project/postern/host/attach/accounts"
	"github.com/postern-project/postern/host/attach/admission"
	"github.com/postern-project/postern/host/attach/leases"
	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/attach/transport"
	"github.com/postern-project/postern/host/egress"
)

// AttachedServer serves a cluster that something else runs. Its start waits for
// nothing: that cluster's API server may be down, and may need this server to come up.
func AttachedServer() fx.Option { return fx.Options(attachedServerModules...) }

var attachedServerModules = slices.Concat(assembly.Common, routing, []fx.Option{
	attach.Module,
	roots.Module,
	accounts.Module,
	admission.Module,
	leases.Module,
	transport.Module,
	fx.Supply(egress.Self{}),
})

// AttachedAgent holds a node's tunnels to attached servers.
func AttachedAgent() fx.Option { return fx.Options(attachedAgentModules...) }

var attachedAgentModules = slices.Concat(assembly.AttachedAgent, []fx.Option{attach.Module})
