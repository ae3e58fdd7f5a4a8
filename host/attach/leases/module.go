package leases

import (
	"context"
	"log/slog"
	"net/netip"
	"os"
	"strings"

	"go.uber.org/fx"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/attach/roots"
	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/internal/serverlist"
	"github.com/postern-project/postern/host/internal/startup"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/token"
	"github.com/postern-project/postern/host/tunnel"
)

// Module provides the tunnel's ServerID, and announces the servers and the mode.
var Module = fx.Module("leases",
	fx.Provide(
		NewSelf,
		newPolicyPeers,
		func(self Self) tunnel.ServerID { return tunnel.ServerID(self.ID) },
		func(self Self, cfg *config.Config, client kubernetes.Interface, log *slog.Logger) *Roster {
			return New(self, cfg.LeaseNamespace, client, log)
		},
		func(r *Roster) health.Out { return health.Out{Check: health.Check{Name: "servers", Report: r.report}} },
	),
	fx.Invoke(announce),
)

// NewSelf describes this server. Its ID has a random end, kept in dir, since two servers may have one host name.
func NewSelf(cfg *config.Config, dir datadir.Dir, r *roots.Roots) (self Self, err error) {
	const maxStem = 56
	stem, path := strings.TrimRight(cfg.NodeName[:min(len(cfg.NodeName), maxStem)], ".-")+"-", dir.Path("server", "id")
	stored, _ := os.ReadFile(path)
	// A data directory that was copied to another host must not bring its ID along.
	if self.ID = strings.TrimSpace(string(stored)); !strings.HasPrefix(self.ID, stem) || nodeinfo.ValidateName(self.ID) != nil {
		self.ID = stem + token.NewPassword()[:5]
		err = atomicfile.Write(path, []byte(self.ID+"\n"), 0o600)
	}
	if cfg.AdvertiseAddress.IsValid() {
		self.Address = netip.AddrPortFrom(cfg.AdvertiseAddress, uint16(cfg.SupervisorPort)).String()
	}
	if cfg.TLSCertFile == "" {
		self.CAHash = token.HashCA(r.Tunnel.PEM)
	}
	return self, err
}

func announce(lc fx.Lifecycle, r *Roster, live *config.Live, index *routes.Index, agents *tunnel.Server) {
	again := serverlist.Announce(source{r, index}, live, agents)
	startup.Add(lc, startup.Step{Name: "list this server", Needs: startup.InformersRunning}).
		Append(background.Hook(func(ctx context.Context) { r.Run(ctx, again) }))
}
